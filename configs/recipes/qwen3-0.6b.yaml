# Only its update has run on a GPU, with unfused layers. One GPU, which the trainer and the server take turns on:
#   launch/run torchrun --nproc-per-node 1 launch/train.py configs/recipes/qwen3-0.6b.yaml data.train=YOUR_FILE
run: {dir: runs/qwen3-0.6b, steps: 200}
model: {path: Qwen/Qwen3-0.6B, dtype: bfloat16}
data:
  train: examples/arithmetic/train.jsonl  # a placeholder: give your own
  chat_template_args: {enable_thinking: false}
  max_prompt_tokens: 1024
reward: {fn: math, workers: 8}
rollout: {prompts_per_step: 32, samples_per_prompt: 8, max_new_tokens: 1024}
algorithm:
  loss_fn_config: {clip_low_threshold: 0.8, clip_high_threshold: 1.28}
  correction: {max_weight: 2.0}
train: {max_tokens_per_microbatch: 16384, logits_dtype: float32}
optimizer: {lr: 1e-6}
