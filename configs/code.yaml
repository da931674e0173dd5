# Teaches a 135M model to write small functions that pass hidden tests, on CPU. It needs bubblewrap or Apptainer.
run: {dir: runs/code, steps: 6, seed: 0, device: cpu}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: examples/code/train.jsonl
  eval: examples/code/eval.jsonl
  system_prompt: Reply with a block of Python.
reward: {fn: code, workers: 2}
sandbox: {seconds: 2}
rollout: {prompts_per_step: 6, samples_per_prompt: 8, max_new_tokens: 28, truncated: penalize, truncation_penalty: 0.5}
eval: {every: 6, temperature: 1.0, samples_per_prompt: 4}
optimizer: {lr: 2e-5}
