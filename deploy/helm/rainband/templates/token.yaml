{{- if not .Values.tokenSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-token") }}
{{- $token := dig "data" "token" (randAlphaNum 43 | b64enc) $earlier }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rainband.metadata" (dict "root" . "role" "token") | nindent 2 }}
data:
  token: {{ $token }}
  # What `rainband node-token` prints.
  node-token: {{ $token | b64dec | trim | print "rainband nodes " | sha256sum | print "rbn_" | b64enc }}
{{- end }}
