# Not yet run on a GPU; its update has been traced at full size. 8 nodes of 8 H200s train (64 ranks), 16 generate.
#   SERVER_NODES=16 sbatch --nodes 24 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-235b-a22b.yaml \
#     data.train=YOUR_FILE
extends: qwen3-30b-a3b.yaml
run: {dir: runs/qwen3-235b-a22b, timeout_seconds: 3600}
model: {path: Qwen/Qwen3-235B-A22B}
server: {tensor: 8, args: [--ep-size, 8]}
parallel: {pipeline: 8}
train: {max_tokens_per_microbatch: 4096}
