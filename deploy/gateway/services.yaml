# The OpenAI endpoint, at http://kvconductor-gateway:8080/v1.
apiVersion: v1
kind: Service
metadata:
  name: kvconductor-gateway
spec:
  selector:
    app.kubernetes.io/name: kvconductor-gateway
  ports:
    - {name: openai, port: 8080, targetPort: openai}
---
# The address of each gateway, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: kvconductor-gateway-status
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: kvconductor-gateway
  ports:
    - {name: status, port: 13333, targetPort: status}
---
# The address of each engine. It must be headless: behind one cluster IP, a gateway could not choose.
apiVersion: v1
kind: Service
metadata:
  name: kvconductor-engines
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: vllm  # the label of your engines' pods
  ports:
    - {name: http, port: 8000}
