"""The objectives of pre-training, one in each file, and their registry.

They import TensorFlow only in the methods that build graphs, since checking and planning do without it.
"""
