{{- if not .Values.tokenSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-token") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rainband.metadata" (dict "root" . "role" "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 43 | b64enc) $earlier }}
{{- end }}
