"""A training job: the checks before it, its wiring, its loop and its step."""
