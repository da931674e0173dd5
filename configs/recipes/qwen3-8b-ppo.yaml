# Not yet run on a GPU. PPO with a critic on one node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-8b-ppo.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-ppo}
parallel: {tensor: 1, sequence: false, pipeline: 2}
train: {max_tokens_per_microbatch: 4096}
rollout: {prompts_per_step: 1024, samples_per_prompt: 1}
algorithm: {advantage: gae, gamma: 1.0, lam: 1.0}
critic: {lr: 1e-5, warmup_steps: 10}
