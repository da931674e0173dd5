# DAPO (arXiv:2503.14476) with the paper's settings. Not yet run on a GPU. Sixteen nodes of 8 GPUs, colocated:
#   sbatch --nodes 16 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/dapo-32b.yaml data.train=FILE data.eval=FILE
run: {dir: runs/dapo-32b, steps: 400}
model: {path: Qwen/Qwen2.5-32B}
data:
  train: examples/arithmetic/train.jsonl  # placeholders for DAPO-Math-17k and AIME 2024
  eval: examples/arithmetic/eval.jsonl
  max_prompt_tokens: 2048
reward: {fn: math, args: {wrong: -1}}
rollout:
  prompts_per_step: 512
  samples_per_prompt: 16
  max_new_tokens: 20480
  overlong_buffer_tokens: 4096  # soft overlong punishment
  drop_tied_groups: true        # dynamic sampling, by correctness alone
  tie_key: score
  max_sampling_rounds: 30
  colocate: true
algorithm:
  loss_fn_config: {eps_clip: 0.2, eps_clip_higher: 0.28}  # clip-higher
  aggregation: token_mean                                 # token-level loss
  minibatches: 16
optimizer: {lr: 1e-6, warmup_steps: 20, weight_decay: 0.1, betas: [0.9, 0.999]}
eval: {every: 5, samples_per_prompt: 32, temperature: 1.0, top_p: 0.7}
checkpoint: {every: 20, keep_best: eval/pass@1, background: true}
parallel: {tensor: 4, pipeline: 2, context: 2, sequence: true}
server: {tensor: 8}
train: {max_tokens_per_microbatch: 4096}
