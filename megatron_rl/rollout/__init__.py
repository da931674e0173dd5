"""What runs in the rollout process: its service, the collector of batches, evaluation, and their reports."""
