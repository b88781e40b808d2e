"""Starts a job's processes, joins them, and ends them together."""
