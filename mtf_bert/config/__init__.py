"""What a model is (`BertConfig`, presets) and how a command is set up (settings). No TensorFlow.

A setting's default of None depends on the source or the task, as its help says.
"""
