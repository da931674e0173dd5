"""Moving weights to the servers, and whose turn it is on shared GPUs."""
