# Not yet run on a GPU. One node of 8 GPUs: 3 ranks train, and servers on the other 5 get only the adapter.
#   launch/run torchrun --nproc-per-node 3 launch/train.py configs/recipes/qwen3-8b-lora.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-lora}
model: {lora: {rank: 32, alpha: 32}}
rollout: {max_staleness: 2}
parallel: {tensor: 1, sequence: false}
server: {tensor: 1}
optimizer: {lr: 1e-5}
