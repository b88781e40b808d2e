"""The Task interface, the one `model_fn`, its hooks, and the loops that drive it."""
