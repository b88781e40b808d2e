"""Where bytes live: local and remote paths, safe writes, locks, decoding, and the run folder with its logs.

What a text or a table means belongs in `text`. Nothing here loads TensorFlow.
"""
