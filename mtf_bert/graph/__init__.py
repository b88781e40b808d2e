"""The `Task` interface, and the graph of one step: micro-batches, the total loss and the update."""
