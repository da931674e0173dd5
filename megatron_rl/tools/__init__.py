"""What the `megatron-rl` command runs around a training job."""
