# Not yet run on a GPU. One node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-8b.yaml data.train=YOUR_FILE
extends: qwen3-0.6b.yaml
run: {dir: runs/qwen3-8b, steps: 500}
model: {path: Qwen/Qwen3-8B}
parallel: {tensor: 2, sequence: true}
train: {max_tokens_per_microbatch: 8192}
server: {tensor: 2}
reward: {workers: 32}
rollout: {prompts_per_step: 128, max_new_tokens: 4096}
algorithm: {minibatches: 2}
checkpoint: {every: 20, background: true}
