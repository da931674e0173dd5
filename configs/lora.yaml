# The quickstart with low-rank adapters, which want about ten times its learning rate.
extends: quickstart.yaml
run: {dir: runs/lora}
model: {lora: {rank: 16, alpha: 32}}
optimizer: {lr: 3e-4}
