extends: ppo.yaml
parallel: {context: 2}
algorithm: {loss_fn: gspo, aggregation: seq_mean_token_mean}
