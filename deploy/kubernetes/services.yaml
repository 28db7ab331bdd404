# One address for the replicas that are ready.
apiVersion: v1
kind: Service
metadata:
  name: kvconductor
spec:
  selector:
    app.kubernetes.io/name: kvconductor
  ports:
    - {name: http, port: 13333, targetPort: http}
---
# A name for each replica, such as kvconductor-0.kvconductor-replicas, for clients that fail over.
apiVersion: v1
kind: Service
metadata:
  name: kvconductor-replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: kvconductor
  ports:
    - {name: http, port: 13333, targetPort: http}
