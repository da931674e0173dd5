"""The typed schema, its loader and its cross-checks."""
