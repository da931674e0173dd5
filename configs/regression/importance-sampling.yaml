extends: ppo.yaml
algorithm: {loss_fn: importance_sampling, advantage: trloo, aggregation: seq_mean_token_sum}
