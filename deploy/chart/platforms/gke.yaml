# GKE Standard, on node pools with the label gke-no-default-nvidia-gpu-device-plugin=true.
agent:
  # There is no container toolkit. Google's installer puts the driver here.
  driverDir: /home/kubernetes/bin/nvidia
  gpuNodeLabelKeys: [cloud.google.com/gke-accelerator]
