#!/usr/bin/env bash
# From the project's root:  sbatch --nodes N --gpus-per-node G launch/slurm/train.sbatch CONFIG.yaml [section.key=value ...]
# docs/clusters.md describes SERVER_NODES, RANKS_PER_NODE, CONTAINER_IMAGE and CONTAINER_MOUNTS.
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
[ -f launch/slurm/common.sh ] || { echo "submit this from the root of the megatron-rl checkout" >&2; exit 2; }
source launch/slurm/common.sh
[ $# -gt 0 ] || fail "name a config: sbatch [...] launch/slurm/train.sbatch CONFIG.yaml"

# The time limit is near. A file, unlike a signal, waits for a step of any length.
signalled=false run_dir=
request_stop() { signalled=true; if [ -n "$run_dir" ]; then touch "$run_dir/STOP"; fi; }
trap request_stop USR1

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
settings=$(on_node "${nodes[0]}" "${tool[@]}" get run.dir,rollout.replay,rollout.servers "$@")
{ IFS= read -r run_dir; read -r replay; read -r servers; } <<<"$settings"
if [ -z "${SERVER_NODES:-}" ]; then
  SERVER_NODES=$((${#nodes[@]} / 2))
  if [ "$replay$servers" != "null[]" ]; then SERVER_NODES=0; fi
fi
trainers=$((${#nodes[@]} - SERVER_NODES))
[ "$trainers" -ge 1 ] || fail "SERVER_NODES=$SERVER_NODES leaves none of the ${#nodes[@]} nodes to train on"
ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
on_node "${nodes[0]}" "${tool[@]}" check "$@" --ranks $((trainers * ranks))
mkdir -p "$run_dir/logs"
if $signalled; then touch "$run_dir/STOP"; else rm -f "$run_dir/STOP"; fi

address_of() { scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+'; }
# Below the ephemeral range, and different for neighbouring jobs.
port=$((20000 + (SLURM_JOB_ID * 131 + ${SLURM_RESTART_COUNT:-0} * 17) % 10000))

children=() overrides=()
trap 'kill "${children[@]}" 2>/dev/null || true; wait' EXIT
if [ "$SERVER_NODES" -gt 0 ]; then
  export SGLANG_ADMIN_API_KEY=${SGLANG_ADMIN_API_KEY:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
  count=$(on_node "${nodes[-1]}" "${tool[@]}" serve "$@" --count) urls=
  for ((index = trainers; index < ${#nodes[@]}; index++)); do
    node=${nodes[index]} first=$((port + 1 + (index - trainers) * count % 2000))
    address=$(address_of "$node")
    "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$node" --output="${run_dir//%/%%}/logs/serve-$node.log" \
      "${environment[@]}" "${tool[@]}" serve "$@" --host "$address" --port "$first" --name "$node" &
    children+=($!)
    for ((server = 0; server < count; server++)); do urls+="\"http://$address:$((first + server))\","; done
  done
  overrides=("rollout.servers=[${urls%,}]")
fi

echo "training on ${nodes[*]:0:trainers}; each node's output is in $run_dir/logs"
"${step[@]}" --nodes="$trainers" --ntasks="$trainers" --nodelist="$(IFS=,; echo "${nodes[*]:0:trainers}")" \
  --kill-on-bad-exit=1 "${environment[@]}" \
  bash -c 'exec torchrun --node-rank "$SLURM_PROCID" "$@" >>"$0/trainer-$SLURMD_NODENAME.log" 2>&1' "$run_dir/logs" \
  --nnodes "$trainers" --nproc-per-node "$ranks" \
  --master-addr "$(address_of "${nodes[0]}")" --master-port "$port" launch/train.py "$@" "${overrides[@]}" &
trainer=$!
children+=("$trainer")
running() { for child in "$@"; do if kill -0 "$child" 2>/dev/null; then return 0; fi; done; return 1; }
serving=$SERVER_NODES started=$(date +%s)
while running "$trainer"; do
  sleep 1
  if [ "$serving" -gt 0 ] && ! running "${children[@]:0:SERVER_NODES}"; then
    tail -n 25 "$run_dir/logs/serve-${nodes[-1]}.log"
    [ -n "$(find "$run_dir/metrics.jsonl" -newermt "@$started" 2>/dev/null)" ] || fail "no server node is left"
    echo "no server node is left; the trainer saves its last step after server.start_timeout_seconds"
    serving=0
  fi
done
code=0
wait "$trainer" || code=$?
tail -n 25 "$run_dir/logs/trainer-${nodes[0]}.log" || true

if [ "$code" = 0 ] && $signalled && ! grep -q '"finished"' "$run_dir/run.json"; then
  scontrol requeue "$SLURM_JOB_ID"
elif [ "$code" != 0 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES_ON_FAILURE:-0}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
