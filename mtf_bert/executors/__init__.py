"""What takes the loop's steps and saves them: a TensorFlow session, PJRT, or `TPUEstimator`."""
