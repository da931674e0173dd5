# Not yet run on a GPU. Four nodes of 8 GPUs: two train (16 ranks) while two generate.
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-30b-a3b.yaml data.train=YOUR_FILE
extends: qwen3-32b.yaml
run: {dir: runs/qwen3-30b-a3b}
model: {path: Qwen/Qwen3-30B-A3B}
parallel: {tensor: 1, sequence: false, pipeline: 2, expert: 4}
train: {recompute: full, recompute_layers: null}
algorithm: {replay_routes: true}
