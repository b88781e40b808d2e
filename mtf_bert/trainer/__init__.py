"""Opens the devices, settles the layout, and runs the one training loop."""
