# Not yet run on a GPU. Four nodes of 8 GPUs: two train (16 ranks) while two generate.
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-32b.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-32b}
model: {path: Qwen/Qwen3-32B}
# Four stages would update a little faster, but two keep `doctor`'s rehearsal small.
parallel: {tensor: 4, pipeline: 2}
rollout: {max_new_tokens: 8192, max_staleness: 2, colocate: false}
server: {tensor: 4}
train: {max_tokens_per_microbatch: 16384, recompute: full, recompute_layers: 24}
