{{- if not .Values.existingSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: Secret
{{ include "memtrace.metadata" . }}
data:
  token: {{ dig "data" "token" (randAlphaNum 32 | b64enc) $old }}
{{- end }}
