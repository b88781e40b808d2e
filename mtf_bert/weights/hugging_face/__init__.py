"""Hugging Face's format: finding a model's files, reading its weights and tokenizer, and writing them."""
