"""Each job is a plain function from settings to results. It checks all that it can before TensorFlow loads."""
