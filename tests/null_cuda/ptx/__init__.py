"""Executes compiled Triton kernels with numpy, to show what the interpreter cannot: wrong hints and compilers' faults.

A program's threads run in step, so races do not show. Nor do faults of ptxas, which comes after PTX.
"""
