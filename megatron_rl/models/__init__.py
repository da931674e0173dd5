"""Model families and Hugging Face folders, described without Megatron."""
