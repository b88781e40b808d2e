"""What devices can hold, compute and send, and what this machine has."""
