"""What pre-training and fine-tuning share: the run, its model, its backend and its evaluations."""
