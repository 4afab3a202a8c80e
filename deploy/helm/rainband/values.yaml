# Build the images from deploy/Dockerfile, and push them where the cluster can pull.
image:
  registry: ""  # such as registry.example.com/team/
  tag: ""  # the chart's appVersion by default
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys `token`, for the coordinator, and `node-token`, which `rainband node-token`
# prints, for the rest. Without one the chart makes its own, and keeps it across upgrades.
# That needs Helm to see the cluster, so set this with Argo CD or `helm template`.
tokenSecret: ""

tls:
  # A Secret with ca.crt, tls.crt and tls.key. Without one, traffic inside the cluster is plain.
  # The certificate must name RELEASE-coordinator and *.RELEASE-servers.NAMESPACE.svc.
  secret: ""
  # Admit only callers that have a certificate from that CA.
  clientAuth: true
  # With clientAuth: a Secret with the tls.crt and tls.key of the workers, which users' code can
  # read. `rainband certs --name caller` makes a certificate that cannot pass for a service.
  workerSecret: ""
  # A Secret with the ca.key from `rainband certs`, which only the coordinator mounts. With it the
  # cluster takes invitations, for `rainband join` and `rainband login`. It needs clientAuth: false.
  caKeySecret: ""

coordinator:
  # LoadBalancer or NodePort opens it to callers outside Kubernetes. Those need TLS, and an entry
  # in networkPolicy.clients.
  serviceType: ClusterIP
  storage:
    size: 20Gi
    className: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  podSecurityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
  env: []
  nodeSelector: {}
  tolerations: []

servers:
  # In pods of their own.
  replicas: 2
  # One more in each worker's pod, with the resources and env below. The workers are then a
  # StatefulSet, whose pods have names that a certificate can hold. It needs Kubernetes 1.29.
  besideWorkers: false
  # A server finds its memory from its limit, and refuses shards that would not fit.
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 4Gi}
  podSecurityContext: {}
  env: []
  nodeSelector: {}
  tolerations: []

workers:
  # null leaves the number to an autoscaler.
  replicas: 2
  # The workers in each pod. A run can seat those of one pod as a group, with gpus_per_worker or
  # processes_per_worker.
  groupSize: 1
  # Each worker gets one nvidia.com/gpu, and the image whose tag ends in -cuda.
  gpu: false
  runtimeClassName: ""  # such as nvidia, where that is not the default
  # Lets a worker take users' runs even on a node that has no Landlock to confine their code.
  allowUnconfined: false
  # After SIGTERM a worker hands in the batch that it is on. Allow for your longest.
  gracePeriodSeconds: 120
  # Of a pod's /dev/shm, which NCCL and DataLoaders use. By default, 2Gi for each of its workers.
  sharedMemory: ""
  # Of a pod. Its workers share as many threads as its CPU limit allows.
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2"}
  # For the data.
  volumes: []
  volumeMounts: []
  # Laid over user and group 10001; for instance, supplementalGroups that may read the data.
  podSecurityContext: {}
  env: []
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who else may reach the coordinator, and with tls.caKeySecret the servers too, such as:
  # - ipBlock: {cidr: 10.0.0.0/16}. kubectl port-forward needs no entry.
  clients:
    - podSelector:
        matchLabels: {rainband-client: "true"}
  # Who may scrape metrics, such as: - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  scrapers: []
