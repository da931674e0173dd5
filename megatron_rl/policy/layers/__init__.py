"""A decoder's layers, built of Megatron's parallel linear layers with our kernels between them."""
