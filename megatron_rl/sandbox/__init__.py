"""Runs commands that nobody trusts, confined by bubblewrap or Apptainer."""
