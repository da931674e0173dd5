"""From prompts to a step's trajectories: episodes, groups and the process that runs them."""
