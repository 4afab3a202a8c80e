{{- $size := int (.Values.workers.groupSize | default 1) -}}
{{- $it := dict "root" . "role" "workers" "program" "worker" "own" .Values.workers "command" (ternary "several-workers" "" (gt $size 1)) -}}
{{- $gpu := ternary (dict "limits" (dict "nvidia.com/gpu" $size)) dict $it.own.gpu -}}
{{- $beside := .Values.servers.besideWorkers -}}
{{- if and $beside (semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail "servers.besideWorkers needs sidecar containers, which came with Kubernetes 1.29" }}
{{- end }}
{{- $tls := .Values.tls }}
{{- if and $tls.secret $tls.clientAuth (not $tls.caKeySecret) (or (not $tls.workerSecret) (eq (toString $tls.workerSecret) $tls.secret)) }}
{{- fail "tls.clientAuth needs a tls.workerSecret other than tls.secret, or users' code could pass for the coordinator" }}
{{- end -}}
apiVersion: apps/v1
kind: {{ if $beside }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "rainband.metadata" $it | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $it.own.replicas) }}
  replicas: {{ $it.own.replicas }}
  {{- end }}
  {{- if $beside }}
  serviceName: {{ .Release.Name }}-servers
  podManagementPolicy: Parallel
  {{- else }}
  strategy:
    # A new pod could not start before an old one has given up its GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  {{- end }}
  selector:
    matchLabels:
      {{- include "rainband.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "rainband.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "rainband.pod" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ $it.own.gracePeriodSeconds }}
      {{- if $beside }}
      {{- $server := dict "root" . "role" "servers" "program" "ps" "own" .Values.servers "healthPort" 7473 "metricsPort" 9471 "nameSuffix" "-server" }}
      # A sidecar ends after the worker, and the last worker of a run needs a server to save it.
      initContainers:
        - {{- include "rainband.server" $server | nindent 10 }}
          restartPolicy: Always
      {{- end }}
      containers:
        - {{- include "rainband.container" $it | nindent 10 }}
          {{- $device := ternary list (list "--device" (ternary "cuda" "cpu" $it.own.gpu)) (and $it.own.gpu (gt $size 1)) }}
          args: {{ concat $device (ternary (list "--allow-unconfined") list $it.own.allowUnconfined) | toJson }}
          env:
            {{- if gt $size 1 }}
            - {name: GROUP_SIZE, value: {{ quote $size }}}
            {{- end }}
            {{- include "rainband.env" $it | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9470}
          resources: {{ merge $gpu $it.own.resources | toJson }}
          volumeMounts:
            {{- include "rainband.mounts" $it | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- with $it.own.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "rainband.volumes" $it | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $it.own.sharedMemory | default (printf "%dGi" (mul 2 $size)) }}}
        {{- with $it.own.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
