{{- $this := dict "root" . "name" "api" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "goalstream.labels" $this | nindent 4 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels: {{- include "goalstream.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "goalstream.labels" $this | nindent 8 }}
    spec:
      {{- include "goalstream.pod" $this | nindent 6 }}
      containers:
        - {{- include "goalstream.container" $this | nindent 10 }}
          args: [serve, --host=0.0.0.0, --port=8000]
          ports:
            - {name: http, containerPort: 8000}
          # Kubernetes goes on sending requests to a pod for a few seconds after it has begun to stop it.
          lifecycle:
            preStop:
              exec: {command: [python, -c, "import time; time.sleep(10)"]}
          # These ask /livez, because /healthz fails when the pipeline stalls, and searches must still be answered then.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /livez, port: http}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.api.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "goalstream.labels" $this | nindent 4 }}
spec:
  selector: {{- include "goalstream.labels" $this | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
