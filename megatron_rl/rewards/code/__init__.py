"""`reward.fn: code`, which runs the Python of a response against the tests of its row."""
