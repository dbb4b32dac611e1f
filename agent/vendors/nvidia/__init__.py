"""NVIDIA's cards, through NVML, the driver's memory limits and MPS."""
