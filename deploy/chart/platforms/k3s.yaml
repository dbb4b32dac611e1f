# k3s with NVIDIA's toolkit installed on the node. k3s makes the class, and runc stays the default.
runtimeClassName: nvidia
