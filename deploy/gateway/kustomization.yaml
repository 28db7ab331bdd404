apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - services.yaml
  - disruption-budget.yaml
images:
  - name: kvconductor
    newName: kvconductor  # where you pushed the image of deploy/Dockerfile
    newTag: latest
configMapGenerator:
  - name: kvconductor-gateway
    literals:  # any KVCONDUCTOR_GATEWAY_* flag or KVCONDUCTOR_* setting
      - KVCONDUCTOR_GATEWAY_URLS=http://kvconductor-engines:8000
