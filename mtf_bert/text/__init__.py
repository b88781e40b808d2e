"""Vocabularies, tokenizers and readers of users' text. No TensorFlow."""
