# Not yet run on a GPU. Qwen3-32B teaches Qwen3-8B on one node of 8 GPUs: 6 train and sample, and 2 serve the teacher.
#   launch/run torchrun --nproc-per-node 6 launch/train.py configs/recipes/qwen3-8b-distillation.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-distillation}
reward: {fn: null, workers: null}
rollout: {prompts_per_step: 256, samples_per_prompt: 4}
algorithm: {distillation: {coef: 1.0, teacher: Qwen/Qwen3-32B, tensor: 2}}
