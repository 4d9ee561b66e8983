{{- define "memtrace.labels" -}}
app.kubernetes.io/name: memtrace
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "memtrace.metadata" -}}
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "memtrace.labels" . | nindent 4 }}
{{- end }}
