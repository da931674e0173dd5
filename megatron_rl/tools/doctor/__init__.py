"""`megatron-rl doctor` checks one machine (machine.py), and with a config rehearses a launch (rehearsal.py)."""
