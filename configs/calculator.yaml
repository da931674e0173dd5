# RL with a tool. Give it the export of calculator-start.yaml: model.path=runs/calculator-start/hf
extends: calculator-start.yaml
run: {dir: runs/calculator, epochs: null, steps: 3}
data: {supervised: false, train: examples/calculator/train.jsonl, eval: examples/calculator/eval.jsonl}
environment: {name: "examples/calculator/environment.py:Calculator", max_turns: 3}
rollout: {samples_per_prompt: 4, max_new_tokens: 48, dump: true}
eval: {temperature: 1.0, samples_per_prompt: 2}
optimizer: {lr: 1e-5}
