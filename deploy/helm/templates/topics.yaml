{{- if .Values.topics.create }}
{{- $this := dict "root" . "name" "topics" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-topics
  labels: {{- include "goalstream.labels" $this | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    spec:
      {{- include "goalstream.pod" $this | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "goalstream.container" $this | nindent 10 }}
          args:
            - topics
            - create
            - --partitions={{ .Values.topics.partitions }}
            - --replication={{ .Values.topics.replication }}
{{- end }}
