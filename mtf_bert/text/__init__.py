"""Readers that turn users' corpora, tables and inputs into documents, rows and examples.

Opening and decoding a file belongs in `storage`, and token ids in `tokenization`. Nothing here loads TensorFlow.
"""
