"""The APIs that an agent can speak. Each is a codec between its own JSON and the one form in base.py."""
