"""The names that gpuslice puts on Kubernetes objects. They are public and never change."""

PREFIX = "gpuslice.io/"
SCHEDULER = "gpuslice"
CLAIMS_SCHEDULER = "gpuslice-claims"  # the same scheduler, with Kubernetes' own allocator of claims off
SCHEDULERS = (SCHEDULER, CLAIMS_SCHEDULER)
DRA_DRIVER = "gpuslice.io"  # also the name of the DeviceClass
NAMESPACE = "gpuslice-system"
PLACEHOLDER_NAMESPACE = "gpuslice-placeholders"
EXTENDER = "gpuslice-extender"  # the source of its Events

# The chart's objects
WEBHOOK_SERVICE = "gpuslice-webhook"
SELF_SIGNED_SECRET = "gpuslice-self-signed"
WEBHOOK_CONFIGURATIONS = tuple(
    f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/gpuslice"
    for kind in ("mutating", "validating")
)

# Container resources
MEMORY = PREFIX + "memory"
MEMORY_PERCENT = PREFIX + "memory-percent"
CORE = PREFIX + "core"
PERCENT = PREFIX + "percent"
CARDS = PREFIX + "cards"
SLOT = PREFIX + "slot"
DRIVER = PREFIX + "driver"  # an attachable container's: the driver's libraries, and no card
# In place of the slot. No node has it, so the kubelet asks no plugin. It has a group of its own, which the
# first release's kube-scheduler does not ignore, as that release's extender would not see the request.
INIT_SLOT = "init." + SLOT
NODE_RESOURCES = (SLOT, DRIVER, INIT_SLOT)  # the webhook alone gives them

# Pod annotations that users write
REQUEST = PREFIX + "request"
SPLIT = PREFIX + "split"
CONTAINERS = PREFIX + "containers"
MODELS = PREFIX + "models"
EXCLUDE_MODELS = PREFIX + "exclude-models"
UUIDS = PREFIX + "uuids"
EXCLUDE_UUIDS = PREFIX + "exclude-uuids"
STRATEGY = PREFIX + "strategy"
FRAMEWORKS = PREFIX + "frameworks"
LINKS = PREFIX + "links"
REPLICAS = PREFIX + "replicas"
GANG = PREFIX + "gang"
GANG_SIZE = PREFIX + "gang-size"
ATTACHABLE = PREFIX + "attachable"  # read as a label too
ATTACH_TO = PREFIX + "attach-to"  # makes the pod an attach pod for the pod of this name
ATTACH_CONTAINER = PREFIX + "attach-container"
DETACH = PREFIX + "detach"  # on an attach pod: an ID for the request, after `force ` if it is forced
RESIZE = PREFIX + "resize"  # a request, which the extender removes as it answers

# On attach pods
HOLDER = PREFIX + "holder"  # a label, with the target's UID
ATTACHED = PREFIX + "attached"  # the agent's record
IN_USE = PREFIX + "in-use"  # a finalizer, from before the grant until the last handle is closed

# Annotations that gpuslice writes
INTENT = PREFIX + "intent"
ASKED = PREFIX + "asked"  # the request as it was before admission rewrote it
SELECTORS = PREFIX + "selectors"  # by container, the cards that its ResourceClaim allows
CAPACITY = PREFIX + "capacity"  # on a ResourceClaim: its amounts, which the API server may drop
PLACEMENT = PREFIX + "placement"
INVENTORY = PREFIX + "inventory"
DEVICES_PREFIX = "devices." + PREFIX  # then a container's name: its cards, for a fieldRef to read
MEMORY_PREFIX, CORE_PREFIX = "memory." + DEVICES_PREFIX, "core." + DEVICES_PREFIX  # likewise, its amounts
EXPLAINED = PREFIX + "explained"  # on a pod that failed for want of its agent, once it has an Event
REPLACED_SCHEDULER = PREFIX + "replaced-scheduler"  # the one that the pod named
NOMINATION = PREFIX + "nomination"
RESIZED = PREFIX + "resized"  # the answer to the last request to resize
# Those of the autoscalers' annotations that the webhook has added, which say nothing of the owner's wishes
BLOCKS_SCALE_DOWN = PREFIX + "blocks-scale-down"
CAUGHT_UP = PREFIX + "caught-up"  # a mark that the extender writes on its own pod
RETRY = PREFIX + "retry"  # changed only to make the scheduler try a waiting pod again

# A label of a namespace or a node that has come over from another tool
MOVED = PREFIX + "moved"

# What other tools put on a node
HAMI_NODE = "hami.io/node-nvidia-register"  # an annotation, with the cards that HAMi serves
OPERATOR_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"  # a label, by which the GPU Operator runs its plugin
CLIQUE = "nvidia.com/gpu.clique"  # a label, equal on nodes that NVLink joins

# What other tools put on a pod, and gpuslice reads
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"  # an annotation
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"  # likewise
GPU_POD = PREFIX + "gpu-pod"  # a label, by which the second webhook rule skips what the first has admitted
KUEUE_ADMITTED = "kueue.x-k8s.io/podset"  # a label

# Pod labels for autoscaling
PLACEHOLDER = PREFIX + "placeholder"  # also an annotation, which names a pod that it stands for
OCCUPIES_NODE = PREFIX + "occupies-node"  # keeps placeholders off the pod's node

# Label and annotation of the Leases in which agents report
USAGE = PREFIX + "usage"

# Node label: "true" brings the agent, and "false" keeps it away
NODE = PREFIX + "node"

# The kind of the CDI spec that agents write
CDI_KIND = PREFIX + "gpu"

# ConfigMap label
POLICY = PREFIX + "policy"

# Container variables
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
CARDS_VARIABLE = "GPUSLICE_CARDS"
MEMORY_VARIABLE = "GPUSLICE_MEMORY_MIB"
CORE_VARIABLE = "GPUSLICE_CORE"
FRACTION_VARIABLE = "GPUSLICE_MEMORY_FRACTION"
FREE_FRACTION_VARIABLE = "GPUSLICE_FREE_MEMORY_FRACTION"
NO_DEVICES = "void"
DRIVER_ONLY = "none"  # the driver's libraries, and no card
