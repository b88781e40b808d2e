"""Paths (local or remote), safe writes, decoding, and the run folder. Only a remote path loads TensorFlow."""
