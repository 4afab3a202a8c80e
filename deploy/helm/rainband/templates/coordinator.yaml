{{- $it := dict "root" . "role" "coordinator" "program" "coordinator" "own" .Values.coordinator -}}
{{- $tls := .Values.tls -}}
{{- $serviceType := $it.own.serviceType | default "ClusterIP" -}}
{{- if and $tls.caKeySecret (or (not $tls.secret) $tls.clientAuth) }}
{{- fail "tls.caKeySecret needs tls.secret, and tls.clientAuth=false: whoever is invited has no certificate" }}
{{- end }}
{{- if and (ne $serviceType "ClusterIP") (not $tls.secret) }}
{{- fail "this coordinator.serviceType needs tls.secret, or tokens would leave Kubernetes in the clear" }}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  type: {{ $serviceType }}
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
            {{- if $tls.caKeySecret }}
            - {name: RAINBAND_TLS_CA_KEY, value: /etc/rainband/ca/ca.key}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: console, containerPort: 7480}
            - {name: metrics, containerPort: 9470}
          resources: {{ toJson $it.own.resources }}
          volumeMounts:
            {{- include "rainband.mounts" $it | nindent 12 }}
            - {name: state, mountPath: /var/lib/rainband}
            {{- if $tls.caKeySecret }}
            - {name: ca, mountPath: /etc/rainband/ca, readOnly: true}
            {{- end }}
      volumes:
        {{- include "rainband.volumes" $it | nindent 8 }}
        {{- with $tls.caKeySecret }}
        - name: ca
          secret: {secretName: {{ quote . }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $it.own.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $it.own.storage.size }}}
