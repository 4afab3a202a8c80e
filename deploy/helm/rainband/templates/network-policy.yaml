{{- if .Values.networkPolicy.enabled }}
# It limits only what comes in: model files may need to fetch data.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rainband.metadata" (dict "root" . "role" "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rainband.selector" (dict "root" .) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "rainband.selector" (dict "root" .) | nindent 14 }}
      ports: [{port: 7470}, {port: 7471}]
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{port: 7470}, {port: 7480}{{ if $.Values.tls.caKeySecret }}, {port: 7471}{{ end }}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 9470}{{ if $.Values.servers.besideWorkers }}, {port: 9471}{{ end }}]
    {{- end }}
{{- end }}
