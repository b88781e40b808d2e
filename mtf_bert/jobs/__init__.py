"""Whole jobs as plain functions: settings in, results out. All that can be checked is, before TensorFlow loads."""
