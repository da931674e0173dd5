# Serves the Tinker API for a 135M model, on CPU:
#   launch/run torchrun --nproc-per-node 1 -m megatron_rl.cli tinker configs/tinker.yaml
run: {dir: runs/tinker, device: cpu}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32, lora: {rank: 32}}
tinker: {enabled: true}
