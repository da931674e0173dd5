"""Trajectories from SGLang servers or from a file. Nothing else in the package speaks to SGLang."""
