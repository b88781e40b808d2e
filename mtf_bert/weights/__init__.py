"""Sources of weights, and loading them into a model."""
