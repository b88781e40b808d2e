"""What a training step costs on a mesh, from shapes alone, and the search for the best layout. No TensorFlow."""
