"""Serves the Tinker API.

The HTTP side runs in the rollout process (service.py), and turns requests into commands (commands.py). The trainer's
ranks ask it for one command after another, and carry each out together (backend.py).
"""
