"""Thin commands: flags to settings, one call, and errors without tracebacks."""
