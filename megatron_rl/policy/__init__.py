"""Process groups, a Megatron-Core model with a head, and its trainer."""
