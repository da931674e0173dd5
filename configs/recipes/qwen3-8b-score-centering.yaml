# Not yet run on a GPU. The default loss of TRL's asynchronous trainer on one node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-8b-score-centering.yaml data.train=YOUR_FILE
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-score-centering}
rollout: {max_staleness: 4, steps_ahead: 1}
algorithm:
  loss_fn: score_centering
  loss_fn_config: {clip_low_threshold: 0.5, clip_high_threshold: 5.0, top_tokens: 8}
  correction: {max_weight: null}
