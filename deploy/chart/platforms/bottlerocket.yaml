# Bottlerocket's NVIDIA variants, with settings.kubelet-device-plugins.nvidia.enabled = false.
agent:
  # Karpenter sets this label. Give a managed node group the label gpuslice.io/node=true.
  gpuNodeLabelKeys: [karpenter.k8s.aws/instance-gpu-name]
