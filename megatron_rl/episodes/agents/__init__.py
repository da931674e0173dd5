"""Episodes of agents that call the model through an OpenAI-compatible endpoint."""
