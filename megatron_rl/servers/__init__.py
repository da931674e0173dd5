"""SGLang servers and their processes. Nothing else in the package speaks to SGLang."""
