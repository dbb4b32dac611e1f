# NVIDIA's GPU Operator 25.10 or newer, installed with devicePlugin.enabled=false.
agent:
  # gpuslice's own pods reach the cards through NVIDIA's runtime. GPU pods are served by CDI, and need no class.
  runtimeClassName: nvidia
  # With Operator 26.7 or newer, uncomment this, so that it stops gpuslice's pods for a driver upgrade.
  # nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
