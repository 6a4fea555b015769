{{/* Each of these takes the chart's root, and the component's name. */}}

{{- define "goalstream.labels" -}}
app.kubernetes.io/name: goalstream
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{- define "goalstream.pod" -}}
automountServiceAccountToken: false
{{- with .root.Values.serviceAccount }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
# Kubernetes would otherwise set variables such as GOALSTREAM_PORT, which goalstream reads as settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .root.Values.tlsSecret }}
  - {name: tls, secret: {secretName: {{ quote . }}}}
  {{- end }}
{{- end }}

{{- define "goalstream.container" -}}
{{- $values := .root.Values -}}
name: {{ .name }}
image: {{ required "Set `image`: build it from deploy/Dockerfile." $values.image | quote }}
envFrom:
  - secretRef:
      name: {{ required "Set `secret` to a Secret with GOALSTREAM_REDIS and GOALSTREAM_KEY." $values.secret | quote }}
env:
  - name: GOALSTREAM_KAFKA
    value: {{ required "Set `kafka` to the bootstrap servers." $values.kafka | quote }}
  {{- range $name, $value := $values.settings }}
  - name: GOALSTREAM_{{ $name | upper | replace "-" "_" }}
    {{- if kindIs "slice" $value }}
    value: {{ join " " $value | quote }}
    {{- else }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
    {{- end }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $values.tlsSecret }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
{{- end }}
