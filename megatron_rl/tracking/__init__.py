"""A running job's logs: metrics, health warnings and the run folder."""
