"""The typed schema and the reading of config files. Nothing here imports torch."""
