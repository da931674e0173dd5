"""The Megatron-Core policy. Nothing else in the package imports Megatron."""
