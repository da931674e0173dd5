"""First on a server's PYTHONPATH, where each module here hides the installed package of its name."""
