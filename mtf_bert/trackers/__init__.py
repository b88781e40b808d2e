"""Sends a run's settings and logs to MLflow or Weights & Biases. The run folder stays the record."""
