apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvconductor
spec:
  replicas: 2
  serviceName: kvconductor-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: kvconductor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvconductor
    spec:
      # A Service named kvconductor would set KVCONDUCTOR_PORT=tcp://..., which is our port setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: kvconductor
      containers:
        - name: kvconductor
          image: kvconductor
          args: [serve, --host, 0.0.0.0, --state-dir, /var/lib/kvconductor]
          envFrom:
            - configMapRef:
                name: kvconductor
          env:
            - name: KVCONDUCTOR_TOKEN
              valueFrom:
                secretKeyRef:
                  name: kvconductor
                  key: token
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: KVCONDUCTOR_ADVERTISE_URL
              value: http://$(POD_IP):13333
          ports:
            - name: http
              containerPort: 13333
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/kvconductor
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
