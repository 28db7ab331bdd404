apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvconductor-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: kvconductor-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvconductor-gateway
    spec:
      # A Service named kvconductor-gateway would set KVCONDUCTOR_GATEWAY_PORT=tcp://..., which is our --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 140  # the pause before the stop, --drain-secs, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kvconductor-gateway
      containers:
        - name: gateway
          image: kvconductor
          args: [gateway, --host, 0.0.0.0, --conductor-host, 0.0.0.0, --conductor-port, "13333"]
          envFrom:
            - configMapRef:
                name: kvconductor-gateway
          env:
            - name: KVCONDUCTOR_TOKEN  # guards the status port, not the OpenAI endpoint
              valueFrom:
                secretKeyRef: {name: kvconductor-gateway, key: token}
            - name: KVCONDUCTOR_GATEWAY_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: kvconductor-gateway, key: engine-api-key, optional: true}
            - name: HF_TOKEN  # for the tokenizer of a gated model
              valueFrom:
                secretKeyRef: {name: kvconductor-gateway, key: hf-token, optional: true}
            - name: HF_HOME
              value: /var/cache/kvconductor
          ports:
            - {name: openai, containerPort: 8080}
            - {name: status, containerPort: 13333}
          startupProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: openai}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: openai}
            periodSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending it new connections
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvconductor}
            - {name: tokenizers, mountPath: /var/cache/kvconductor}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tokenizers, emptyDir: {}}
