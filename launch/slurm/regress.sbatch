#!/usr/bin/env bash
# Runs a regression suite on one node. The arguments are those of `megatron-rl regress`:
#   sbatch --gpus-per-node 8 launch/slurm/regress.sbatch configs/regression model.path=M rollout.replay=R --curves DIR
#SBATCH --job-name=megatron-rl-regress
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
[ -f launch/slurm/common.sh ] || { echo "submit this from the root of the megatron-rl checkout" >&2; exit 2; }
source launch/slurm/common.sh
on_node "$SLURMD_NODENAME" "${tool[@]}" regress "$@"
