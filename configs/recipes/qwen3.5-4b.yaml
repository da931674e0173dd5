# Not yet run on a GPU; its update has been traced at full size. One node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3.5-4b.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3.5-4b}
model: {path: Qwen/Qwen3.5-4B}
parallel: {tensor: 1, sequence: false}
