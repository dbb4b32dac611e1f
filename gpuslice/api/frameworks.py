"""The frameworks that can be told their share. The webhook checks the names, and the agent acts on them."""

JAX, TENSORFLOW, PYTORCH, VLLM, SGLANG = ALL = ("jax", "tensorflow", "pytorch", "vllm", "sglang")
USUAL = (JAX, TENSORFLOW)  # older releases of PyTorch fail on its option
# The variable and value that keep a framework from taking most of a card as it starts.
GROW_AS_NEEDED = {
    JAX: ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    TENSORFLOW: ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
}
