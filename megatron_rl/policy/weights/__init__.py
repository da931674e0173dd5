"""Moving weights and adapters between the ranks' shards and whole Hugging Face tensors."""
