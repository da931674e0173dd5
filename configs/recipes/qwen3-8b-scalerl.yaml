# Not yet run on a GPU. ScaleRL's algorithm (arXiv 2510.13786) on one node of 8 GPUs, colocated (8 ranks):
#   sbatch --nodes 1 --gpus-per-node 8 launch/slurm/train.sbatch configs/recipes/qwen3-8b-scalerl.yaml data.train=YOUR_FILE
# The model, batch, lengths and rate are those of qwen3-8b.yaml, which has ScaleRL's float32 logits in the trainer.
# ScaleRL also interrupts long reasoning and lets the model answer. Here a response at the limit is cut off.
extends: qwen3-8b.yaml
run: {dir: runs/qwen3-8b-scalerl}
rollout: {max_staleness: 8, steps_ahead: 2, drop_tied_groups: true, retire_pass_rate: 0.9}
algorithm:
  advantage: examples/ideas/batch_normalised.py:advantages
  loss_fn: cispo
  loss_fn_config: {clip_low_threshold: 0.0, clip_high_threshold: 5.0}
  old_logprobs: rollout
  aggregation: prompt_mean
  correction: {max_weight: null}
