extends: ppo.yaml
algorithm: {loss_fn: cross_entropy}
optimizer: {schedule: cosine, warmup_steps: 1, weight_decay: 0.1}
