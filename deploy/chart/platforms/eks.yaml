# EKS with the NVIDIA image of Amazon Linux 2023, where NVIDIA's runtime is the default.
agent:
  # Karpenter sets this label. Give a managed node group the label gpuslice.io/node=true.
  gpuNodeLabelKeys: [karpenter.k8s.aws/instance-gpu-name]
