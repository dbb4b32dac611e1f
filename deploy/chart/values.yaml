image:
  # Built from deploy/Dockerfile, and pushed where the cluster can pull it.
  repository: gpuslice
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For every pod of gpuslice's own. `extraEnv` takes `env` entries, such as HTTPS_PROXY and NO_PROXY.
podAnnotations: {}
podLabels: {}
extraEnv: []

# Empty creates a PriorityClass called gpuslice, above every class that users can create.
priorityClassName: ""
# The RuntimeClass of NVIDIA's runtime, for the agent and for GPU pods. Leave it empty where that runtime is the default.
runtimeClassName: ""

tls:
  # cert-manager, self-signed, or auto, which is cert-manager where the cluster has it.
  mode: auto

# The fields of a Settings document. If aliases, resourceNames or takeOverNvidiaGpu are set here, pods
# that use them are refused while the webhook is down, like any other GPU pod.
settings: {}
# PlacementPolicy, CardPolicy and Queue documents, without apiVersion. More may live in ConfigMaps of your own.
policies:
  - kind: PlacementPolicy
    name: default
    priority: -1000

migration:
  # Set it while another tool serves GPUs. That tool's pods are then left alone, except in namespaces that
  # have the label gpuslice.io/moved=true.
  enabled: false

webhook:
  replicas: 2
  # Pods here that request no GPU are not changed, so they can see every card.
  skipNamespaces: [kube-system, gpu-operator, nvidia-device-plugin]
  # The kubelet's port number, since firewalls that let the control plane reach only a few ports have this one.
  port: 10250
  statusPort: 8080
  # For an API server that cannot reach pods, as on EKS with an overlay network. Both ports must then be
  # free on the node, so `port` cannot stay 10250, and each replica needs a node of its own.
  hostNetwork: false
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

scheduler:
  replicas: 2
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # the cluster's version
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

extender:
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

agent:
  # How a container gets its card: cdi, operator, gke or envvar. With auto, each agent finds out for its node.
  handover: auto
  # Where the container runtime reads CDI specs. The agent writes its own spec to the last of them.
  cdiDirs: [/etc/cdi, /var/run/cdi]
  # The driver's directory on a node that has no container toolkit, as on GKE. It makes the agent privileged.
  driverDir: ""
  # Like runtimeClassName above, but for gpuslice's own pods alone. GPU pods need no class where CDI serves them.
  runtimeClassName: ""
  podAnnotations: {}
  kubeletDir: /var/lib/kubelet
  # Empty means device-plugins under kubeletDir. An unmodified kubelet with another --root-dir still uses
  # /var/lib/kubelet/device-plugins: give that here.
  devicePluginsDir: ""
  # Advertises gpuslice.io/memory, core and the rest in node status. An autoscaler needs autoscaling.nodeGroups instead.
  nodeTotals: false
  # Gives the agent SYS_ADMIN and the node's cgroups, which the driver's hard memory limit needs.
  driverLimits: true
  # Lets the agent see MIG instances under NVIDIA's container toolkit. It gives the agent SYS_ADMIN.
  mig: false
  # Lets agents evict pods, which a policy's `enforce: evict` needs. RBAC cannot limit that to an agent's own node.
  mayEvict: true
  # A directory on each node with a cards.yaml, to simulate those cards in place of real ones.
  simulatedCardsDir: ""
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  nodeSelector: {}
  # Where the agent runs unless nodeSelector is given: on nodes with any one of these labels set to "true".
  # The label gpuslice.io/node=false takes it off a node.
  gpuNodeLabels:
    - gpuslice.io/node
    - nvidia.com/gpu.present
    - feature.node.kubernetes.io/pci-10de.present
  # Also on nodes that have one of these labels, whatever its value.
  gpuNodeLabelKeys: []
  tolerations:
    - operator: Exists

autoscaling:
  # The kinds of GPU node that Cluster Autoscaler or Karpenter can add, each like
  # {nodeSelector: {pool: a10}, cards: 4, model: NVIDIA A10, memory: 23028Mi}. `memory` is that of one card.
  nodeGroups: []

# A hard memory limit on drivers before r615, through HAMi-core's libvgpu.so. Name an image that has the library, `sh`
# and `cp`, or the file on each node. The agent gets DAC_OVERRIDE and FOWNER, to remove what containers leave behind.
preload:
  image: ""
  pathInImage: /k8s-vgpu/lib/nvidia/libvgpu.so
  hostPath: ""

# The pod on each GPU node that runs NVIDIA's MPS daemons for the cards that a CardPolicy puts under MPS.
mps:
  enabled: true
  # The size of the /dev/shm that a node's MPS daemons share with their clients.
  shmSize: 8Gi
  # No memory limit, as MPS servers count towards it.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# The first two need the Prometheus Operator. `labels` are those by which your Prometheus or Grafana selects.
monitoring:
  podMonitor:
    enabled: false
    labels: {}
    interval: ""  # Prometheus's own
  # Also the recording rules that `kubectl gpuslice report` reads.
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels: {}  # empty means grafana_dashboard: "1", which Grafana's sidecar looks for

# Adds reading nodes and Leases to Kubernetes' role `view`, for `kubectl gpuslice ui`, `nodes` and `top`.
tenantRole:
  enabled: false
  # Groups that have `view` only in their own namespaces. They may then read nodes, policies and usage reports,
  # which name the GPU pods of all namespaces.
  groups: []

# Serves ResourceClaims of the DeviceClass gpuslice.io. It needs Kubernetes 1.34 or newer.
claims:
  enabled: false

# Lets `kubectl gpuslice attach` give a running container a card. It makes the agent privileged.
attach:
  enabled: false
  # The image that attach pods run. Empty means gpuslice's own, which their node has already. A pause image takes less memory.
  image: ""
