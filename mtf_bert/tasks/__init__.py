"""One file, or one folder, for each task."""
