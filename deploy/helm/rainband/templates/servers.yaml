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
    {{- include "rainband.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 7471, appProtocol: grpc}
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
        - {{- include "rainband.container" $it | nindent 10 }}
          args:
            - --listen
            - ":7471"
            {{- if .Values.tls.secret }}
            # Certificates cannot name a pod's address, which is otherwise better: DNS may be stale.
            - --advertise
            - $(RAINBAND_NAME).{{ .Release.Name }}-servers.{{ .Release.Namespace }}.svc
            {{- end }}
          env:
            {{- include "rainband.env" $it | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7471}
            - {name: metrics, containerPort: 9470}
          resources: {{ toJson $it.own.resources }}
          volumeMounts:
            {{- include "rainband.mounts" $it | nindent 12 }}
      volumes:
        {{- include "rainband.volumes" $it | nindent 8 }}
