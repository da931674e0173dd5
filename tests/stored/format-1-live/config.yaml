run: {dir: run, steps: 4, device: cpu}
model: {path: model, dtype: float32}
rollout: {temperature: 0.7, prompts_per_step: 2, samples_per_prompt: 3, max_new_tokens: 5,
  dump: true}
optimizer: {lr: 0.02}
checkpoint: {every: 2}
tracking: {samples_every: null}
data: {train: prompts.jsonl}
reward: {fn: 'reward.py:letters', workers: 1}
