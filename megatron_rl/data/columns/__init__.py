"""Columns that hold more than one number for a token, and the form in which files keep them."""
