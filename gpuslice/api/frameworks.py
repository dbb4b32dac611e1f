"""The frameworks that can be told their share. The webhook checks the names, and the agent acts on them."""

JAX, TENSORFLOW, PYTORCH = ALL = ("jax", "tensorflow", "pytorch")
USUAL = (JAX, TENSORFLOW)  # older releases of PyTorch fail on its option
