"""What a model is (`BertConfig`, presets) and how a command is set up (settings). No TensorFlow."""
