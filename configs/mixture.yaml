# RL on two sources with a reward each. Give it the export of supervised.yaml: model.path=runs/supervised/hf
run: {dir: runs/mixture, steps: 6, device: cpu}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train:
    - {path: examples/arithmetic/train.jsonl, name: sums}
    - {path: examples/arithmetic/differences-train.jsonl, name: differences, weight: 2, reward: "examples/arithmetic/reward.py:stated"}
  eval:
    - {path: examples/arithmetic/eval.jsonl, name: sums}
    - {path: examples/arithmetic/differences-eval.jsonl, name: differences, reward: "examples/arithmetic/reward.py:stated"}
  system_prompt: You are a helpful assistant.
reward: {fn: math, workers: 1}
rollout: {prompts_per_step: 6, samples_per_prompt: 8, max_new_tokens: 12, dump: true}
eval: {every: 3, before_training: false, temperature: 1.0, samples_per_prompt: 2}
optimizer: {lr: 2e-5}
checkpoint: {keep: 1, keep_best: eval/reward}
