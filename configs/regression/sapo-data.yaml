extends: ppo.yaml
algorithm: {loss_fn: sapo, advantage: dr_grpo, correction: {max_weight: 1.5, veto_below: 0.2}}
