"""A run's evaluations: their history, the best checkpoint, early stopping."""
