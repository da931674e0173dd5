"""From a YAML file to a config whose settings agree with each other and with the model."""
