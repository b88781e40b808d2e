"""What a run shows as it goes: `metrics.jsonl`, TensorBoard's events, the progress bar and pictures."""
