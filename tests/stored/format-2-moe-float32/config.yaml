run: {dir: run, steps: 4, device: cpu}
model: {path: model, dtype: float32}
parallel: {expert: 2}
rollout: {temperature: 0.7, replay: rollouts.jsonl}
optimizer: {lr: 0.02}
checkpoint: {every: 2}
tracking: {samples_every: null}
