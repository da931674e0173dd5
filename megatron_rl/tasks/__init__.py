"""Prompt files, rewards and environments."""
