run: {dir: run, steps: 4, device: cpu}
model: {path: model, dtype: float32, lora: {rank: 2, alpha: 4}}
parallel: {expert: 2}
rollout: {temperature: 0.7, replay: rollouts.jsonl}
algorithm: {advantage: gae, lam: 0.9}
critic: {lr: 0.02}
optimizer: {lr: 0.02}
checkpoint: {every: 2}
tracking: {samples_every: null}
