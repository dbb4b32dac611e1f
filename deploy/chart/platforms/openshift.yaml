# OpenShift with NVIDIA's GPU Operator 25.10 or newer, with CDI on and devicePlugin.enabled=false.
# The chart sees OpenShift by itself, and grants the privileged SCC to gpuslice's pods on GPU nodes.
agent:
  # Where CDI is off, as on a cluster that was upgraded, CRI-O has no such class: set this to "".
  runtimeClassName: nvidia
webhook:
  # The Operator's namespace has another name here.
  skipNamespaces: [kube-system, nvidia-gpu-operator]
