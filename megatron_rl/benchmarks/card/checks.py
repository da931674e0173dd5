"""What the machine is, and whether the trainer's results on it are right."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megatron_rl.benchmarks.card.step import Setup, read_recipe
from megatron_rl.benchmarks.update.shapes import BatchShape, random_trainer
from megatron_rl.benchmarks.update.steps import Setting, TransformersTrainer
from megatron_rl.kernels import choices
from megatron_rl.models.families import parse_architecture
from megatron_rl.policy.backend import prepare_backend
from megatron_rl.policy.statistics import Statistics
from megatron_rl.policy.trainer import Trainer
from megatron_rl.policy.update import Update
from megatron_rl.runtime.world import choose_device
from megatron_rl.tracking.performance import device_name
from megatron_rl.tracking.run_folder import package_versions

RECIPES = ("qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b")
OPTIONAL_PACKAGES = ("flash-attn-4", "liger-kernel", "cut-cross-entropy", "verl")
# A parameter's gradient may be this far from float32's, or twice as far as that of transformers in bfloat16.
LEAST_ERROR_LIMIT = 0.05


@dataclass
class Machine:
    card: str
    card_gib: float
    processor: str
    cores: int
    versions: dict[str, str]

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.card} with {self.card_gib:.0f} GiB; {self.cores} cores of {self.processor}\n{versions}"


@dataclass
class Check:
    """A step fails if any of its checks has a fault."""

    title: str
    faults: list[str]
    figures: dict[str, dict[str, float]] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n  ".join([f"{'FAILED' if self.faults else 'ok'}: {self.title}", *self.faults[:20]])


def machine(_: Setup) -> Iterator[Machine]:
    device = choose_device("cuda")
    versions = package_versions() | {"CUDA": str(torch.version.cuda)}
    versions |= package_versions(["nvidia-cudnn-cu13", *OPTIONAL_PACKAGES])
    gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    yield Machine(device_name(device), gib, device_name(torch.device("cpu")), len(os.sched_getaffinity(0)), versions)


def kernels(setup: Setup) -> Iterator[Check]:
    """The start-up checks of each recipe. A job would go on with a slower kernel, but here that is a fault."""
    device = setup.bench().world.device
    for name in RECIPES:
        config, model = read_recipe(setup, name)
        prepare_backend(config.model, device)
        from megatron_rl.policy.kernel_checks import check_kernels

        choices.begin_job([])  # or a kernel that the last recipe rejected would pass unchecked
        float32_logits = config.train.logits_dtype == "float32"
        job = (parse_architecture(model), config.parallel, config.train.share_prefixes, float32_logits)
        yield Check(f"the kernels of {name}", check_kernels(device, getattr(torch, config.model.dtype), *job))


def gradients(setup: Setup) -> Iterator[Check]:
    """One microbatch of the 0.6B recipe, with random weights, against transformers in float32."""
    bench = setup.bench()
    config, model = read_recipe(setup, "qwen3-0.6b")
    shape = BatchShape(model, 2, 32, 28) if setup.small else BatchShape(model, 2, 1024, 896)
    trainer = random_trainer(bench, model, config.train)
    update = Update.of(trainer, config.algorithm, skips_idle_turns=False)
    update.accumulate(shape.sequences(), Statistics(bench.world))

    def by_transformers(dtype: torch.dtype) -> dict[str, Tensor]:
        reference = TransformersTrainer(trainer.model.folder, bench.world.device, dtype)
        reference.add_gradient(shape.sequences(), Setting(budget=shape.length, head="a plain head"))
        return {name: master.grad for name, master in reference.masters.items() if master.grad is not None}

    exact = by_transformers(torch.float32)
    rounded = by_transformers(torch.bfloat16)
    yield compare_gradients(f"{shape} ({trainer.model.description})", _whole_gradients(trainer, exact), rounded, exact)
    trainer.groups.close()


def _whole_gradients(trainer: Trainer, like: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the names of transformers. What no shard holds stays NaN."""
    whole = {name: torch.full_like(tensor, torch.nan) for name, tensor in like.items()}
    for shard in trainer.model.weights.held:
        for piece in shard.pieces:
            part = shard.values.main_grad.narrow(piece.dim, piece.offset, piece.length)  # type: ignore[attr-defined]
            whole[piece.tensor].narrow(piece.dim, piece.start, piece.length).copy_(part)
    return whole


def compare_gradients(
    batch: str, ours: dict[str, Tensor], rounded: dict[str, Tensor], exact: dict[str, Tensor]
) -> Check:
    def errors(gradients: dict[str, Tensor]) -> dict[str, float]:
        return {name: float((gradients[name] - value).norm() / value.norm()) for name, value in exact.items()}

    our_errors = errors(ours)
    their_errors = errors(rounded)
    faults = [
        f"{name} is off by {our_errors[name]:.1e}, and in transformers by {their_errors[name]:.1e}"
        for name in exact
        if not our_errors[name] <= max(LEAST_ERROR_LIMIT, 2 * their_errors[name])
    ]
    worst = f"the worst is off by {max(our_errors.values()):.1e}"
    worst += f", and in transformers' bfloat16 by {max(their_errors.values()):.1e}"
    figures = {"megatron-rl": our_errors, "transformers in bfloat16": their_errors}
    return Check(f"the gradients of {len(exact)} parameters, for {batch}; {worst}", faults, figures)
