"""Extractive question answering, in the format of SQuAD 1.1 and 2.0."""
