"""Using a trained model: encoding and predicting on this machine's devices."""
