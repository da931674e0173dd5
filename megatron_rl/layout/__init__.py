"""How a job's ranks, servers and helper processes are laid over its machines."""
