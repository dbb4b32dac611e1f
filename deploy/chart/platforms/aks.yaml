# AKS with its own driver and no device plugin. NVIDIA's runtime is the default there, so no class is set.
agent:
  nodeSelector: {kubernetes.azure.com/accelerator: nvidia}
settings:
  # Microsoft's guide taints GPU node pools with sku=gpu:NoSchedule.
  tolerateTaints: [nvidia.com/gpu, sku]
