"""Everything that can be checked before weights load or servers start. `megatron-rl check` prints it."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config.layout import describe_layout, fewest_ranks
from megatron_rl.config.load import Inspection, inspect_config
from megatron_rl.config.memory import CARD_GIB, stage_memory
from megatron_rl.config.schema import Config
from megatron_rl.policy.checkpoint_folder import complete_checkpoints, step_of
from megatron_rl.policy.hf_folder import WeightFiles
from megatron_rl.rollout.replay import RolloutFile

if TYPE_CHECKING:
    from megatron_rl.tasks.task import Task


@dataclass
class Preflight:
    inspection: Inspection
    facts: list[tuple[str, str]] = field(default_factory=list)
    task: "Task | None" = None
    replay: RolloutFile | None = None

    @property
    def config(self) -> Config:
        return self.inspection.config


def preflight(
    path: Path,
    overrides: Sequence[str],
    ranks: int | None,
    read_data: bool = True,
    hub_optional: bool = False,
    card: str | None = None,
) -> Preflight:
    """Raises one InputError with every problem."""
    result = Preflight(inspect_config(path, overrides, ranks, hub_optional))
    inspection, config, model = result.inspection, result.config, result.inspection.architecture
    ranks = ranks or fewest_ranks(config.parallel)
    if model:
        shape = f"{model.layers} layers, hidden {model.hidden_size}, vocabulary {model.vocab_size:,}"
        result.facts.append(("model", f"{config.model.path} ({model.family}, {shape}) in {config.model.dtype}"))
    result.facts.append(("layout", describe_layout(config.parallel, model, ranks)))
    if read_data:
        _inspect_files(result)
    inspection.raise_problems()
    if config.rollout.replay is None:
        result.facts.insert(2, ("batch", _batch_arithmetic(config, ranks // config.parallel.ranks_per_replica)))
    if model and card and config.run.device != "cpu":
        stages = stage_memory(config, model, ranks)
        result.facts.insert(2, ("rank memory", "\n".join(f"stage {i}: {stage}" for i, stage in enumerate(stages))))
        if (most := max(stage.total_gib for stage in stages)) > CARD_GIB[card]:
            inspection.cautions.append(
                f"this layout will not fit: about {most:.0f} GiB on a rank, and an {card} has {CARD_GIB[card]:.0f}. "
                "Use more ranks or more parallelism, train.recompute, or a lower train.max_tokens_per_microbatch"
            )
    return result


def _inspect_files(result: Preflight) -> None:
    inspection, config, model = result.inspection, result.config, result.inspection.architecture
    if model and any(Path(config.model.path).glob("*.safetensors")):
        with inspection.checking("model.path"):
            WeightFiles(Path(config.model.path), model)  # reads headers only
    if config.tracking.wandb_project and not importlib.util.find_spec("wandb"):
        inspection.report("tracking.wandb_project", "needs the wandb package; install the wandb extra")
    if config.rollout.replay is None and inspection.sound("rollout.replay"):
        from megatron_rl.tasks.task import inspect_task

        result.task, facts = inspect_task(inspection)
        result.facts += facts
    elif model and config.rollout.replay:
        with inspection.checking("rollout.replay"):
            file = result.replay = RolloutFile(Path(config.rollout.replay), model)
            done = max(map(step_of, complete_checkpoints(Path(config.run.dir, "checkpoints"))), default=0)
            if inspection.sound("run.steps algorithm.minibatches"):
                file.require(range(done + 1, config.run.steps + 1), config.algorithm.minibatches)
            lines, updates = sum(map(len, file.offsets.values())), config.algorithm.minibatches
            result.facts.append(
                ("batch", f"{lines:,} replayed trajectories in {len(file.offsets)} steps; updates a step: {updates}")
            )


def _batch_arithmetic(config: Config, replicas: int) -> str:
    rollout, updates = config.rollout, config.algorithm.minibatches
    trajectories = rollout.prompts_per_step * rollout.samples_per_prompt
    return (
        f"{rollout.prompts_per_step} prompts × {rollout.samples_per_prompt} samples = {trajectories} trajectories "
        f"a step, for {config.run.steps} steps\n"
        f"{updates} update{'s' * (updates > 1)} a step, each with about {trajectories / updates / replicas:.3g} "
        f"trajectories on a replica, in microbatches of up to {config.train.max_tokens_per_microbatch:,} tokens"
    )
