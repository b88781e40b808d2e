"""The backends: what a mesh is made of, and where its variables live."""
