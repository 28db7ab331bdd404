apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvconductor-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvconductor-gateway
