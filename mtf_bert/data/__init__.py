"""From a corpus to records (no TensorFlow), and from records to batches (`stream`, `masking`, `pretraining`)."""
