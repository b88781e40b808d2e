"""Thin commands: flags to settings, a call into `jobs`, and errors without tracebacks."""
