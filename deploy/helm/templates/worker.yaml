{{- $this := dict "root" . "name" "worker" }}
{{- $worker := .Values.worker }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "goalstream.labels" $this | nindent 4 }}
spec:
  {{- if not $worker.scaleOnLag.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # An old worker goes only once a new one has agreed its settings and joined the group.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "goalstream.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "goalstream.labels" $this | nindent 8 }}
    spec:
      {{- include "goalstream.pod" $this | nindent 6 }}
      terminationGracePeriodSeconds: 45
      containers:
        - {{- include "goalstream.container" $this | nindent 10 }}
          args:
            - worker
            - --health-host=0.0.0.0
            - --health-port=8001
            {{- if $worker.changeSettings }}
            - --change-settings
            {{- end }}
          ports:
            - {name: health, containerPort: 8001}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $worker.resources | nindent 12 }}
{{- if $worker.scaleOnLag.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "goalstream.labels" $this | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ .Release.Name }}-worker
  minReplicaCount: {{ $worker.replicas }}
  # A worker beyond the number of partitions would have nothing to do.
  maxReplicaCount: {{ max $worker.replicas .Values.topics.partitions }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "Set `worker.scaleOnLag.prometheus` to its URL." $worker.scaleOnLag.prometheus | quote }}
        query: {{ printf "sum(max by (task) (goalstream_lag_records{%s}))" $worker.scaleOnLag.selector | quote }}
        # A selector that matches nothing must show as an error, and not as no lag.
        ignoreNullValues: "false"
        threshold: {{ $worker.scaleOnLag.recordsPerWorker | int | quote }}
{{- end }}
