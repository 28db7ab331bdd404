apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - services.yaml
  - disruption-budget.yaml
images:
  - name: kvconductor
    newName: kvconductor  # where you pushed the image of deploy/Dockerfile
    newTag: latest
configMapGenerator:
  - name: kvconductor
    literals:  # any KVCONDUCTOR_* setting
      - KVCONDUCTOR_ETCD=http://etcd:2379
