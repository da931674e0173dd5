# Not yet run on a GPU; its update has been traced at full size. Four nodes of 8 GPUs: two train while two generate.
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3.5-35b-a3b.yaml data.train=YOUR_FILE
extends: qwen3-30b-a3b.yaml
run: {dir: runs/qwen3.5-35b-a3b}
model: {path: Qwen/Qwen3.5-35B-A3B}
train: {max_tokens_per_microbatch: 4096}
