"""Using a trained model: encoding, predicting, and exporting it."""
