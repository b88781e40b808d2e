"""Mesh shapes, the registry of named layouts, and the check of a layout against a model. No TensorFlow."""
