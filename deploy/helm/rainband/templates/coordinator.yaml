{{- $it := dict "root" . "role" "coordinator" "program" "coordinator" "own" .Values.coordinator -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  # After a restart, nodes have ten seconds to come back, which probes would use up.
  publishNotReadyAddresses: true
  selector:
    {{- include "rainband.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, appProtocol: grpc}
    - {name: console, port: 7480}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-coordinator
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
          args: [--listen, ":7470", --http, ":7480", --state, /var/lib/rainband/state]
          env:
            {{- include "rainband.env" $it | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: console, containerPort: 7480}
            - {name: metrics, containerPort: 9470}
          resources: {{ toJson $it.own.resources }}
          volumeMounts:
            {{- include "rainband.mounts" $it | nindent 12 }}
            - {name: state, mountPath: /var/lib/rainband}
      volumes:
        {{- include "rainband.volumes" $it | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $it.own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $it.own.storage.size }}}
