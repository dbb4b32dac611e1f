# Choices for the whole cluster. There is at most one Settings document, and every field is optional.
apiVersion: gpuslice.io/v1
kind: Settings
dialects: [gpushare, hami, volcano-vgpu]  # without this line, all are on
units:
  gpushare: MiB
  volcano-vgpu: 10Mi
aliases:
  - resource: nvidia.com/nvidia-rtx-3090
    models: [RTX 3090]
resourceNames:
  nvidia.com/gpumem: example.com/gpu-memory
takeOverNvidiaGpu: true
tolerateTaints: [nvidia.com/gpu, sku]  # without this line, nvidia.com/gpu alone
reserveAfter: 12h  # without this line, 48h
defragment: true
maxEvictionsPerHour: 20  # without this line, 60
exempt:
  - namespaces: [gpu-operator]
