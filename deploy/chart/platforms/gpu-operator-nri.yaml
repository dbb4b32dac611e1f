# NVIDIA's GPU Operator 26.7 or newer, installed with devicePlugin.enabled=false and cdi.nriPluginEnabled=true.
# Put gpuslice's namespace in the toolkit's variable NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
agent:
  # There is no RuntimeClass. The Operator's NRI plugin reads these instead.
  podAnnotations:
    nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all
    nvidia.cdi.k8s.io/container.mps: management.nvidia.com/gpu=all
  # The Operator then stops gpuslice's pods for a driver upgrade.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
