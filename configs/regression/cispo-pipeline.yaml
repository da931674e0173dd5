extends: ppo.yaml
parallel: {pipeline: 2, virtual_pipeline: 2}
algorithm: {loss_fn: cispo, kl_penalty_coef: 0.2, entropy_coef: 0.05}
