"""This folder is on a server's PYTHONPATH. What is in it runs inside SGLang, and may import only torch."""
