"""What each command does, apart from training. Each checks all that it can before TensorFlow loads."""
