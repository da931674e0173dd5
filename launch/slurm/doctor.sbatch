#!/usr/bin/env bash
# Rehearses a launch on a shrunken model. Submit it exactly as you would train.sbatch:
#   sbatch --nodes N --gpus-per-node G launch/slurm/doctor.sbatch CONFIG.yaml [section.key=value ...]
#SBATCH --job-name=megatron-rl-doctor
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:20:00
set -euo pipefail
[ -f launch/slurm/job.sh ] || { echo "submit this from the root of the megatron-rl checkout" >&2; exit 2; }
source launch/slurm/job.sh

plan_nodes
check_job
logs=$run_dir/doctor/logs
mkdir -p "$logs"
rm -f "$logs"/{trainer,serve}-*.log
echo "rehearsing; each node's output is in $logs"
start_servers "$logs" --rehearsal
start_teachers "$logs" --rehearsal
start_ranks "$logs" -m megatron_rl.cli doctor

while running "$trainer"; do
  sleep 1
  if failed_teacher "$logs"; then fail "teachers FAILED, for the reason above"; fi
  for ((index = 0; index < SERVER_NODES; index++)); do
    if ! running "${children[index]}"; then
      cat "$logs/serve-${nodes[trainers + index]}.log"
      fail "servers FAILED on ${nodes[trainers + index]}, for the reason above"
    fi
  done
done
code=0
wait "$trainer" || code=$?
cat "$logs/trainer-${nodes[0]}.log"
if [ "$code" != 0 ]; then grep -h FAILED "$logs"/trainer-*.log | sort -u || true; fi
if [ "$SERVER_NODES" -gt 0 ] && grep -q 'sync was not rehearsed' "$logs/trainer-${nodes[0]}.log"; then
  fail "sync FAILED: the server nodes see run.dir at another path; give it as a full path that all nodes share"
fi
exit "$code"
