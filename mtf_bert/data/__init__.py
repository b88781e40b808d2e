"""Turns a corpus into records, without TensorFlow, and records into `tf.data` batches."""
