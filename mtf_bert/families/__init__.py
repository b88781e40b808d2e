"""One file for each foreign format of a model: its config both ways, and its table of tensor names."""
