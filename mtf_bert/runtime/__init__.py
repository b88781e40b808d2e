"""Runs StableHLO programs on PJRT devices, in one process or several. It needs JAX and NumPy, and no TensorFlow."""
