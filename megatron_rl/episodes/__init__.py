"""Playing one episode, or one group of them, and scoring it."""
