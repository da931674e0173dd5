"""What training sees: trajectories, rollout files, sequences with columns, packing and microbatches."""
