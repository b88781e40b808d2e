"""A benchmark for any accelerator, in two halves: `write` needs TensorFlow, and `run` only JAX, NumPy and PyTorch."""
