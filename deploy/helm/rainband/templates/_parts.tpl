{{/* Each of these takes a dict of `root`, `role`, and where needed `own`, the role's values.
A container that shares its pod has `healthPort`, `metricsPort` and `nameSuffix` too. */}}

{{- define "rainband.selector" -}}
app.kubernetes.io/name: rainband
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "rainband.metadata" -}}
name: {{ .root.Release.Name }}-{{ .role }}
labels:
  {{- include "rainband.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "rainband.podMetadata" -}}
labels:
  {{- include "rainband.selector" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9470"
{{- end }}

{{- define "rainband.pod" -}}
automountServiceAccountToken: false
# A Service would otherwise set variables that start with RAINBAND_.
enableServiceLinks: false
# So that the pod's first process reaps what a killed trainer leaves behind.
shareProcessNamespace: true
{{- $user := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ mergeOverwrite $user .own.podSecurityContext | toJson }}
{{- with .own.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson .root.Values.image.pullSecrets }}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
{{- end }}

{{- define "rainband.container" -}}
{{- $image := .root.Values.image -}}
{{- $health := .healthPort | default 7472 -}}
name: {{ .program }}
image: "{{ $image.registry }}rainband-{{ .program }}:{{ $image.tag | default .root.Chart.AppVersion }}{{ if .own.gpu }}-cuda{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
command: [{{ .command | default (print "rainband-" .program) }}]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  grpc: {port: {{ $health }}}
  periodSeconds: 2
  failureThreshold: 90
livenessProbe:
  grpc: {port: {{ $health }}}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  grpc: {port: {{ $health }}, service: ready}
  timeoutSeconds: 5
{{- end }}

{{- define "rainband.server" -}}
{{ include "rainband.container" . }}
args:
  - --listen
  - ":7471"
  {{- if .root.Values.tls.secret }}
  # Certificates cannot name a pod's address, which is otherwise better: DNS may be stale.
  - --advertise
  - $(POD_NAME).{{ .root.Release.Name }}-servers.{{ .root.Release.Namespace }}.svc
  {{- end }}
env:
  {{- include "rainband.env" . | nindent 2 }}
ports:
  - {name: grpc, containerPort: 7471}
  - {name: metrics{{ .nameSuffix }}, containerPort: {{ .metricsPort | default 9470 }}}
resources: {{ toJson .own.resources }}
volumeMounts:
  {{- include "rainband.mounts" . | nindent 2 }}
{{- end }}

{{- define "rainband.env" -}}
{{- $tls := .root.Values.tls -}}
- {name: RAINBAND_TOKEN_FILE, value: /etc/rainband/token/token}
- {name: RAINBAND_HEALTH, value: ":{{ .healthPort | default 7472 }}"}
- {name: RAINBAND_METRICS, value: ":{{ .metricsPort | default 9470 }}"}
{{- if ne .role "coordinator" }}
- {name: RAINBAND_COORDINATOR, value: "{{ .root.Release.Name }}-coordinator:7470"}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- {name: RAINBAND_NAME, value: "$(POD_NAME){{ .nameSuffix }}"}
{{- end }}
{{- if and $tls.secret (eq .role "workers") }}
- {name: RAINBAND_TLS_CA, value: /etc/rainband/trust/ca.crt}
{{- if $tls.clientAuth }}
- {name: RAINBAND_TLS_CERT, value: /etc/rainband/caller/tls.crt}
- {name: RAINBAND_TLS_KEY, value: /etc/rainband/caller/tls.key}
{{- end }}
{{- else if $tls.secret }}
- {name: RAINBAND_TLS_CA, value: /etc/rainband/tls/ca.crt}
- {name: RAINBAND_TLS_CERT, value: /etc/rainband/tls/tls.crt}
- {name: RAINBAND_TLS_KEY, value: /etc/rainband/tls/tls.key}
- {name: RAINBAND_TLS_CLIENT_AUTH, value: {{ $tls.clientAuth | quote }}}
{{- else }}
- {name: RAINBAND_INSECURE, value: "true"}
{{- end }}
{{- with .own.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A worker runs users' code, so it never gets the key of the coordinator and the servers. */}}
{{- define "rainband.mounts" -}}
{{- $tls := .root.Values.tls -}}
- {name: tmp, mountPath: /tmp}
- {name: token, mountPath: /etc/rainband/token, readOnly: true}
{{- if and $tls.secret (eq .role "workers") }}
- {name: trust, mountPath: /etc/rainband/trust, readOnly: true}
{{- if $tls.clientAuth }}
- {name: caller, mountPath: /etc/rainband/caller, readOnly: true}
{{- end }}
{{- else if $tls.secret }}
- {name: tls, mountPath: /etc/rainband/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "rainband.volumes" -}}
{{- $tls := .root.Values.tls -}}
{{- $isWorker := eq .role "workers" -}}
- {name: tmp, emptyDir: {}}
- name: token
  secret:
    secretName: {{ .root.Values.tokenSecret | default (print .root.Release.Name "-token") | quote }}
    items: [{key: {{ eq .role "coordinator" | ternary "token" "node-token" }}, path: token}]
{{- if and $tls.secret (or (not $isWorker) .root.Values.servers.besideWorkers) }}
- name: tls
  secret: {secretName: {{ quote $tls.secret }}}
{{- end }}
{{- if and $tls.secret $isWorker }}
- name: trust
  secret:
    secretName: {{ quote $tls.secret }}
    items: [{key: ca.crt, path: ca.crt}]
{{- if $tls.clientAuth }}
- name: caller
  secret: {secretName: {{ quote $tls.workerSecret }}}
{{- end }}
{{- end }}
{{- end }}
