"""`launch/card`: checks and timings for one GPU on a machine with no network. It needs a checkout.

__main__.py, wheels.py, parts.py, runner.py    start the steps, and need only Python's own library
step.py                                        the process of a step, which calls a function of the other files
"""
