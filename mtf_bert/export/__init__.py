"""Models that run without mtf-bert, at any batch size and length."""
