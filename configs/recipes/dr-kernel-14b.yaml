# Not yet run on a GPU. As dr-kernel-8b.yaml, on the same four nodes (16 ranks).
extends: dr-kernel-8b.yaml
run: {dir: runs/dr-kernel-14b}
model: {path: Qwen/Qwen3-14B}  # give your cold-start checkpoint here
train: {recompute_layers: null, keep_attention: false}
server: {tensor: 2}
