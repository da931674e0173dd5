"""`megatron-rl plan`: ranks the layouts that fit a cluster, and says how to launch the best."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_rl.config.schema import Config
from megatron_rl.planning.capacity import USABLE_SHARE
from megatron_rl.planning.cluster import starts_servers
from megatron_rl.planning.inspection import inspect_config
from megatron_rl.planning.layout import context_tokens
from megatron_rl.planning.search import Machines, Plan, Search, Settings
from megatron_rl.planning.workload import Workload
from megatron_rl.runtime.errors import InputError, counted
from megatron_rl.tracking.runs import flatten

CHOSEN_KEYS = (
    *(f"parallel.{size}" for size in ("tensor", "pipeline", "virtual_pipeline", "context", "expert", "sequence")),
    *("train.max_tokens_per_microbatch", "train.recompute", "server.tensor", "rollout.colocate", "optimizer.offload"),
)
COLUMNS = {
    "tensor": "parallel.tensor",
    "pipeline": "parallel.pipeline",
    "context": "parallel.context",
    "expert": "parallel.expert",
    "tokens": "train.max_tokens_per_microbatch",
    "recompute": "train.recompute",
}


def prepare_search(
    path: Path, overrides: Sequence[str], machines: Machines, prompt_tokens: int | None, response_tokens: int | None
) -> Search:
    """The file's layout is what the plan replaces, so it may be wrong. An override of such a key is kept."""
    given = [key for key in CHOSEN_KEYS if any(override.partition("=")[0] == key for override in overrides)]
    defaults = flatten(Config.model_validate({"model": {"path": "any"}}).model_dump())
    neutral = [f"{key}={_spelled(defaults[key])}" for key in CHOSEN_KEYS if key.startswith(("parallel", "server"))]
    inspection = inspect_config(path, overrides, hub_optional=True)
    values = flatten(inspection.config.model_dump())
    if any(not inspection.sound(key) for key in given):
        inspection.raise_problems()
    inspect_config(path, [*overrides, *neutral], hub_optional=True).raise_problems()

    config, model = inspection.config, inspection.architecture
    assert model is not None
    fixed = {key: values[key] for key in given}
    _require_plannable(config, machines, fixed)
    workload = Workload.of(config, model, prompt_tokens, response_tokens)
    if sum(workload) > (context := context_tokens(config, model)):
        raise InputError(f"--prompt-tokens and --response-tokens add up to more than the context's {context:,} tokens")
    return Search(config, model, machines, workload, fixed)


def _require_plannable(config: Config, machines: Machines, fixed: Settings) -> None:
    if config.run.device == "cpu":
        raise InputError("plan models GPUs, but run.device is cpu; add run.device=cuda")
    if config.model.dtype != "bfloat16":
        raise InputError("plan models bfloat16, but model.dtype is float32; add model.dtype=bfloat16")
    if isinstance(fixed.get("server.tensor"), list):
        raise InputError("server.tensor: plan takes servers of one size; give a number")
    if machines.nodes > 1 and fixed.get("rollout.colocate"):
        raise InputError("rollout.colocate: servers share the trainer's GPUs on one node only; remove it")
    if (count := machines.server_nodes) is not None:
        allowed = range(1, machines.nodes) if starts_servers(config) and machines.nodes > 1 else range(1)
        if count not in allowed:
            raise InputError(f"--server-nodes must be from {allowed[0]} to {allowed[-1]} for this job, not {count}")


def best_plans(search: Search, count: int) -> list[Plan]:
    if plans := search.plans():
        return plans[:count]
    machines, mend = search.machines, "Use more nodes or larger cards"
    if search.fixed:
        mend += f", or leave {', '.join(search.fixed)} to the plan"
    if not search.servers_fit:
        problem = "no server within a node has room for the weights and a few sequences of full length"
        if machines.nodes * machines.gpus_per_node == 1 and search.config.rollout.max_staleness:
            problem = "with rollout.max_staleness, the servers need a GPU of their own"
        raise InputError(f"nothing fits: {problem}. {mend}, or attach to servers with rollout.servers")
    if search.least_host_gib == float("inf"):
        raise InputError(f"nothing fits: no parallel sizes divide both the model and the trainer's GPUs. {mend}")
    needs, has, where = search.least_gib, machines.card.gib, "on a card"
    if needs == float("inf"):
        needs, has, where = search.least_host_gib, machines.node_memory_gib, "of host memory (--node-memory-gib)"
    raise InputError(
        f"nothing fits: the smallest layout needs {needs:.0f} GiB {where}, "
        f"and a plan may take {USABLE_SHARE * has:.0f} of the {has:.0f}. {mend}"
    )


def overrides_of(plan: Plan) -> list[str]:
    return [f"{key}={_spelled(value)}" for key, value in plan.settings.items()]


def as_json(search: Search, plans: list[Plan]) -> str:
    def entry(plan: Plan) -> dict[str, Any]:
        seconds = {name: getattr(plan, f"{name}_seconds") for name in ("update", "rollout", "step")}
        sizes = {"ranks": plan.split.ranks, "server_nodes": plan.split.server_nodes, "memory_gib": plan.memory_gib}
        return {"overrides": overrides_of(plan), **sizes, "modelled_seconds": seconds}

    return json.dumps(search.workload._asdict() | {"plans": list(map(entry, plans))}, indent=1)


def as_text(search: Search, plans: list[Plan], path: Path, overrides: Sequence[str]) -> str:
    (prompt, response), rollout = search.workload, search.config.rollout
    header = ["", "ranks", "data", *COLUMNS, "servers", "GiB", "update s", "rollout s", "step s"]
    rows = [header, *(_row(place, plan) for place, plan in enumerate(plans, 1))]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        f"A step has {rollout.prompts_per_step} prompts of {prompt:,} tokens, with {rollout.samples_per_prompt} "
        f"responses of {response:,} each (--prompt-tokens, --response-tokens).",
        "Memory is a rank's, for the longest sequences that the config allows. All figures are modelled, not measured.",
        "",
        *("  ".join(cell.rjust(width) for cell, width in zip(row, widths)) for row in rows),
        "",
        "The first one:",
        f"  {_launcher(search.machines, plans[0])} "
        + shlex.join([str(path), *dict.fromkeys([*overrides, *overrides_of(plans[0])])]),
    ]
    return "\n".join(lines)


def _row(place: int, plan: Plan) -> list[str]:
    settings, split, servers = plan.settings, plan.split, "none"
    data = split.ranks // (settings["parallel.tensor"] * settings["parallel.pipeline"] * settings["parallel.context"])
    if split.server_gpus:
        where = "colocated" if split.colocated else f"on {counted(split.server_gpus, 'GPU')}"
        servers = f"tensor {settings['server.tensor']} {where}"
    figures = (plan.memory_gib, plan.update_seconds, plan.rollout_seconds, plan.step_seconds)
    sizes = (place, split.ranks, data, *(settings[key] for key in COLUMNS.values()))
    return [*map(str, sizes), servers, *(f"{figure:.{1 if figure >= 10 else 2}f}" for figure in figures)]


def _launcher(machines: Machines, plan: Plan) -> str:
    if machines.nodes == 1:
        return f"launch/run torchrun --nproc-per-node {plan.split.ranks} launch/train.py"
    allocation = f"--nodes {machines.nodes} --gpus-per-node {machines.gpus_per_node}"
    return f"SERVER_NODES={plan.split.server_nodes} sbatch {allocation} launch/slurm/train.sbatch"


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
