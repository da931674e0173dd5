# Not yet run on a GPU. SkyRL's default algorithm on one node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-8b-dppo.yaml data.train=YOUR_FILE
# prime-rl's default loss is DPPO too, with a small penalty on the squared log ratio that this one lacks.
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-dppo}
algorithm:
  advantage: dr_grpo
  loss_fn: dppo
  loss_fn_config: {}  # which drops the inherited clipping
  aggregation: prompt_mean
  correction: {max_weight: null}
