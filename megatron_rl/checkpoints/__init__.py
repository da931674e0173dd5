"""Saving, resuming and exporting a policy."""
