# docs/kubernetes.md explains these values, and values.schema.json checks them.

model: HuggingFaceTB/SmolVLM-256M-Instruct  # a hub name, or a folder under /cache
revision: ""  # a branch, tag or commit; a pod that starts after the branch has moved takes the running mesh's commit
loraModules: {}  # LoRA adapters, as in {sql: org/sql-lora}: a hub name, or a folder under /cache or in stage.volumeMounts
apiKey: ""  # default: none within the cluster, and a random one with an Ingress, a route, a NodePort or a LoadBalancer
allowAnonymous: false  # draw no key, even then
mutualTls: true  # between the services, with certificates that the chart makes unless existingSecrets.tls names yours
serviceAccountName: ""  # of all pods; it must exist
settings: {}  # flags of every service, without the dashes, as in {dtype: float32, log-format: json}

global:
  HF_TOKEN: ""
  http_proxy: ""
  https_proxy: ""
  no_proxy: ""
  monitoring: false  # a ServiceMonitor, for the Prometheus operator

image:  # REGISTRY/vlmesh-COMPONENT:TAG, as `make push` names them
  registry: localhost
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

existingSecrets:  # each with a name takes the place of what the chart would store
  hfToken: {name: "", key: HF_TOKEN}
  apiKey: {name: "", key: api-key}
  meshToken: {name: "", key: mesh-token}
  redisPassword: {name: "", key: redis-password}  # of the bundled Redis
  redisUrl: {name: "", key: redis-url}
  tls: {name: ""}  # ca.crt, tls.crt and tls.key, for mutualTls

# Every component also takes: image (a whole reference), settings (its own flags), env, volumes, volumeMounts,
# nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName, runtimeClassName,
# serviceAccountName, podLabels and podAnnotations. Redis takes all but settings.
gateway:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 2Gi}}
  autoscaling: {enabled: false, maxReplicas: 8, targetCPUUtilization: 70}

tokenizer:
  replicas: 1
  # It takes a prompt of up to a thousandth of its memory limit.
  resources: {requests: {cpu: 100m, memory: 256Mi, ephemeral-storage: 128Mi}, limits: {memory: 2Gi}}
  autoscaling: {enabled: false, maxReplicas: 4, targetCPUUtilization: 70}

scheduler:
  replicas: 2  # one leads
  resources: {requests: {cpu: 250m, memory: 128Mi, ephemeral-storage: 128Mi}, limits: {memory: 1Gi}}

encoder:
  enabled: true  # false for a text model
  replicas: 1
  gpu: false
  shareStage0: false  # run in stage 0's container and on its GPU; of this section only `settings` then counts
  # surge: whether an upgrade starts a new pod before it ends an old one. Default: unless the pod takes a GPU.
  resources: {requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 2Gi}, limits: {memory: 4Gi}}  # as for a stage
  autoscaling: {enabled: false, maxReplicas: 4, targetCPUUtilization: 70}

stage:
  pipelineParallelSize: 2
  tensorParallelSize: 1
  standbys: 0
  backend: ""  # openvino, torch or native; default: as `vlmesh llm-stage` chooses
  gpu: false  # one per rank
  # surge: as for the encoder
  shmSize: 1Gi  # /dev/shm, for NCCL; what is used counts against the memory limit
  # The CPU limit, or else the request, is the number of threads. On a CPU, the memory limit sizes the KV pool.
  # The storage is for /tmp, and with modelCache.kind=pod for the weights.
  resources: {requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 4Gi}, limits: {memory: 4Gi}}

gpuResource: nvidia.com/gpu

redis:
  bundled: true
  url: ""  # of an external one; or existingSecrets.redisUrl
  image: redis:7.4-alpine
  resources: {requests: {cpu: 50m, memory: 32Mi}, limits: {memory: 256Mi}}

modelCache:  # mounted at /cache
  kind: pod  # pod: lost with it. shared: one ReadWriteMany volume. node: a folder on each node
  existingClaim: ""  # shared: instead of a new claim
  storageClass: ""  # shared
  size: 100Gi  # shared
  hostPath: /var/cache/vlmesh  # node: it must exist, and user 1000 must be able to write to it
  setOwner: false  # shared, node: chown it in an init container, as root, which the "restricted" level forbids
  offline: false  # it is full already: mount it read-only, and never call the hub

timeouts:  # seconds
  startup: 600  # for a process to answer at all; no probe limits a download
  rollout: 3600  # for a new pod to download and load, before Kubernetes reports the upgrade as stuck
  drain: 300  # for an old pod to finish its requests, or to serve on while its successor loads
  recovery: 900  # for requests to wait while a lost pod is replaced

upgradeCheck: true  # `helm upgrade` waits until the stages have settled, and fails unless they answer

clusterDomain: cluster.local  # a gateway without a key answers to its Service's name in this domain

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # added to those for ingress-nginx: large bodies, no buffering, long reads

httpRoute:  # for the Gateway API
  enabled: false
  parentRefs: []
  hostnames: []
  timeout: 0s  # of a whole answer; 0s is none, and "" leaves it to the implementation
  annotations: {}

networkPolicy:
  enabled: true
  gatewayFrom: []  # NetworkPolicy peers that may call the gateway; default: all
  metricsFrom: [{namespaceSelector: {}}]  # who may scrape, with global.monitoring

disruptionBudgets: true

serviceMonitor:
  interval: 15s
  labels: {}

podSecurityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
