# The steps that train.sbatch and doctor.sbatch share. Both take: CONFIG.yaml [section.key=value ...]
source launch/slurm/common.sh
[ $# -gt 0 ] || fail "name a config: sbatch [...] launch/slurm/SCRIPT.sbatch CONFIG.yaml"
job=("$@") children=() attach=() teacher_steps=()
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Below the ephemeral range, and different for neighbouring jobs.
port=$((20000 + (SLURM_JOB_ID * 131 + ${SLURM_RESTART_COUNT:-0} * 17) % 10000))
trap 'kill "${children[@]}" 2>/dev/null || true; wait' EXIT

running() { for child in "$@"; do if kill -0 "$child" 2>/dev/null; then return 0; fi; done; return 1; }
address_of() { scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+'; }

# On a node, its own name may mean 127.0.1.1. So a server's address is looked up here, on another node.
resolved_address_of() {
  local name found
  name=$(address_of "$1")
  found=$(getent ahostsv4 "$name" | awk 'NR == 1 {print $1}') || true
  echo "${found:-$name}"
}

new_key() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

# Sets run_dir, spread_workers, SERVER_NODES, trainers and ranks. The last TEACHER_NODES leave `nodes` for `teacher_nodes`.
plan_nodes() {
  local settings needs_servers servers command colocate others=$((${#nodes[@]} - ${TEACHER_NODES:=0}))
  [ "$others" -ge 1 ] || fail "TEACHER_NODES=$TEACHER_NODES leaves none of the ${#nodes[@]} nodes to train on"
  teacher_nodes=("${nodes[@]:others}")
  nodes=("${nodes[@]:0:others}")
  settings=$(on_node "${nodes[0]}" "${tool[@]}" get run.dir,needs_servers,rollout.servers,server.command,rollout.colocate,rollout.spread_workers "${job[@]}")
  { IFS= read -r run_dir; read -r needs_servers; read -r servers; read -r command; read -r colocate; read -r spread_workers; } <<<"$settings"
  if [ "${SERVER_NODES:-0}" -gt 0 ]; then job+=("rollout.servers=[]") servers="[]"; fi  # ours take their place
  if [ "$needs_servers" = true ] && [ "$servers" = "[]" ]; then
    if [ "$colocate" != true ]; then SERVER_NODES=${SERVER_NODES:-$((${#nodes[@]} / 2))}; fi
    if [ -n "${CONTAINER_IMAGE:-}" ] && [ "$command" = null ]; then find_sglang_in_image; fi
  fi
  SERVER_NODES=${SERVER_NODES:-0}
  trainers=$((${#nodes[@]} - SERVER_NODES))
  [ "$trainers" -ge 1 ] || fail "SERVER_NODES=$SERVER_NODES leaves none of the ${#nodes[@]} nodes to train on"
  ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
}

# An image whose own Python has no SGLang may keep it in a second environment.
find_sglang_in_image() {
  local other=${SGLANG_PYTHON:-/opt/sglang/bin/python}
  local lacks_it='import importlib.util, sys; sys.exit(importlib.util.find_spec("sglang") is not None)'
  if on_node "${nodes[0]}" sh -c 'if python -c "$0" && [ -x "$1" ]; then echo yes; fi' "$lacks_it" "$other" | grep -q yes; then
    echo "the image's python has no SGLang, so servers run in $other"
    job+=("server.command=[\"$other\", -m, sglang.launch_server]")
  fi
}

check_job() {
  local cluster=(--nodes $((${#nodes[@]} + TEACHER_NODES)) --ranks $((trainers * ranks))) cards host_mib
  cluster+=(--server-nodes "$SERVER_NODES" --teacher-nodes "$TEACHER_NODES")
  mapfile -t cards < <(nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits 2>/dev/null | grep -x '[0-9]\+')
  cluster+=(--gpus-per-node "${SLURM_GPUS_ON_NODE:-${#cards[@]}}")
  if [ "${#cards[@]}" -gt 0 ]; then cluster+=(--card "$((cards[0] / 1024)).$((cards[0] % 1024 * 10 / 1024))"); fi
  host_mib=${SLURM_MEM_PER_NODE:-0}
  if [ "$host_mib" -lt 1024 ]; then host_mib=$(awk '/^MemTotal/ {print int($2 / 1024)}' /proc/meminfo); fi
  on_node "${nodes[0]}" "${tool[@]}" check "${job[@]}" "${cluster[@]}" --node-memory-gib $((host_mib / 1024)) --no-trial
}

# start_servers LOG_FOLDER [FLAG ...] runs `serve` on the last nodes, and sets `attach` to the override that names them.
start_servers() {
  [ "$SERVER_NODES" -gt 0 ] || return 0
  local logs=$1 placement count span stride urls= index node node_rank first first_host address server workers hosts=
  export SGLANG_ADMIN_API_KEY=${SGLANG_ADMIN_API_KEY:-$(new_key)}
  placement=$(on_node "${nodes[-1]}" "${tool[@]}" serve "${job[@]}" --count --span)
  { read -r count; read -r span; } <<<"$placement"
  stride=$((span > 1 ? 17 * count : count))  # a server that spans nodes takes 16 more ports to meet at
  for ((index = 0; index < SERVER_NODES; index++)); do
    node=${nodes[trainers + index]} node_rank=$((index % span))
    address=$(resolved_address_of "$node")
    if [ "$node_rank" = 0 ]; then
      first=$((port + 1 + index / span * stride % 2000)) first_host=$address
      for ((server = 0; server < count; server++)); do urls+="\"http://$address:$((first + server))\","; done
    fi
    workers=()
    if [ "$spread_workers" = true ]; then
      workers=(--workers-port $((port + 2400 + index % 300)))
      hosts+="\"$address:${workers[1]}\","
    fi
    "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$node" --output="${logs//%/%%}/serve-$node.log" \
      "${environment[@]}" "${tool[@]}" serve "${job[@]}" --host "$address" --port "$first" --name "$node" \
      --node-rank "$node_rank" --first-host "$first_host" "${workers[@]}" "${@:2}" &
    children+=($!)
  done
  attach=("rollout.servers=[${urls%,}]" "rollout.worker_hosts=[${hosts%,}]")
}

# start_teachers LOG_FOLDER [FLAG ...] runs `serve --teachers` on their nodes, and adds their URLs to `attach`.
start_teachers() {
  [ "$TEACHER_NODES" -gt 0 ] || return 0
  local logs=$1 first=$((port + 2300)) hosts=() index node overrides  # the servers' ports end below
  export MEGATRON_RL_TEACHER_KEY=${MEGATRON_RL_TEACHER_KEY:-$(new_key)}
  for index in "${!teacher_nodes[@]}"; do
    node=${teacher_nodes[index]}
    hosts+=("$(resolved_address_of "$node")")
    "${step[@]}" --nodes=1 --ntasks=1 --nodelist="$node" --output="${logs//%/%%}/serve-$node.log" \
      "${environment[@]}" "${tool[@]}" serve "${job[@]}" --teachers --host "${hosts[index]}" --port "$first" \
      --node-rank "$index" "${@:2}" &
    children+=($!) teacher_steps+=($!)
  done
  overrides=$(on_node "${nodes[0]}" "${tool[@]}" serve "${job[@]}" --teacher-hosts "$(IFS=,; echo "${hosts[*]}")" --port "$first")
  mapfile -t -O "${#attach[@]}" attach <<<"$overrides"
}

# failed_teacher LOG_FOLDER shows the log of a teacher node that has given up, and says whether there is one.
failed_teacher() {
  local index
  for index in "${!teacher_steps[@]}"; do
    if ! running "${teacher_steps[index]}"; then
      tail -n 25 "$1/serve-${teacher_nodes[index]}.log"
      return 0
    fi
  done
  return 1
}

# start_ranks LOG_FOLDER PROGRAM ... runs torchrun on the first nodes, and sets `trainer` to its process id.
start_ranks() {
  local master=127.0.0.1
  if [ "$trainers" -gt 1 ]; then master=$(address_of "${nodes[0]}"); fi
  "${step[@]}" --nodes="$trainers" --ntasks="$trainers" --nodelist="$(IFS=,; echo "${nodes[*]:0:trainers}")" \
    --kill-on-bad-exit=1 "${environment[@]}" \
    bash -c 'exec python -m megatron_rl.tools.torchrun --node-rank "$SLURM_PROCID" "$@" >>"$0/trainer-$SLURMD_NODENAME.log" 2>&1' "$1" \
    --nnodes "$trainers" --nproc-per-node "$ranks" \
    --master-addr "$master" --master-port "$port" "${@:2}" "${job[@]}" "${attach[@]}" &
  trainer=$!
  children+=("$trainer")
}
