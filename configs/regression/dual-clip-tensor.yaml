extends: ppo.yaml
parallel: {tensor: 2, sequence: true}
algorithm: {loss_fn: dual_clip, old_logprobs: rollout, advantage: rloo, loss_fn_config: {clip_ratio_c: 1.5}}
