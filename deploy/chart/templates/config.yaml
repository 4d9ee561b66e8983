apiVersion: v1
kind: ConfigMap
{{ include "memtrace.metadata" . }}
data:
  memtraced.toml: |
    {{- toToml .Values.config | trim | nindent 4 }}
