# Not yet run on a GPU; its update has been traced at full size. Four nodes of 8 GPUs: two train while two generate.
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/glm-4.7-flash.yaml data.train=YOUR_FILE
extends: qwen3-30b-a3b.yaml
run: {dir: runs/glm-4.7-flash}
model: {path: zai-org/GLM-4.7-Flash}
parallel: {expert: 8}
train: {recompute_layers: 21}
server: {tensor: 2}
