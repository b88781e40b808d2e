"""Compiles and runs StableHLO programs on PJRT devices. It needs JAX and NumPy, and no TensorFlow."""
