{{- $it := dict "root" . "role" "servers" "program" "ps" "own" .Values.servers -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  # Training goes on while the coordinator is down, although no server is ready then.
  publishNotReadyAddresses: true
  selector:
    {{- if $it.own.besideWorkers }}
    # Every pod of the release, so that the workers' pods have names in this domain too.
    {{- include "rainband.selector" (dict "root" .) | nindent 4 }}
    {{- else }}
    {{- include "rainband.selector" $it | nindent 4 }}
    {{- end }}
  ports:
    - {name: grpc, port: 7471, appProtocol: tcp}  # it carries lanes too
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $it.own.replicas }}
  serviceName: {{ .Release.Name }}-servers
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "rainband.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "rainband.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "rainband.pod" $it | nindent 6 }}
      containers:
        - {{- include "rainband.server" $it | nindent 10 }}
      volumes:
        {{- include "rainband.volumes" $it | nindent 8 }}
