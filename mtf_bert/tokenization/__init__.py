"""Text to token ids, over the `tokenizers` library. No other package knows how a tokenizer spells its tokens."""
