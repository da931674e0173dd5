"""What trace.py measures and prints."""

from collections import Counter
from dataclasses import dataclass

import torch

from megatron_rl.planning.memory import GIB, RUNTIME_GIB, Load, stage_memory
from megatron_rl.policy.residency import Residency
from tests.null_cuda import one_rank
from tests.null_cuda.roofline import PRODUCTS, Roofline

LARGEST_COMPUTED_ELEMENTS = 2**19


@dataclass
class Trace:
    """Sizes are in GiB. Launches and waits are for one microbatch, and seconds for all of them."""

    backend: str
    stage: int
    microbatches: int
    tokens: int
    keys: int
    resting: float
    peak: float
    reserved: float
    estimate: float  # for these microbatches
    fullest_estimate: float  # for the fullest that the config allows, as `megatron-rl check` gives it
    reserved_after_offload: float
    pinned: float
    launches: int
    waits: int
    seconds: Counter
    collectives: dict

    def __str__(self):
        products = sum(self.seconds[name] for name in PRODUCTS)
        others = Counter({name: time for name, time in self.seconds.items() if name not in PRODUCTS})
        memory = f"resting {self.resting:.1f}, peak {self.peak:.1f} (estimate {self.estimate:.1f})"
        lines = [
            f"{self.backend}; stage {self.stage}",
            f"{self.microbatches} microbatches of {self.tokens} tokens and {self.keys} keys",
            f"GiB: {memory}, reserved {self.reserved:.1f}",
            f"GiB that check allows for the fullest microbatch: {self.fullest_estimate:.1f}",
            f"GiB after offload: reserved {self.reserved_after_offload:.1f}, pinned {self.pinned:.1f}",
            f"each microbatch: {self.launches} launches, {self.waits} waits for the device",
            f"roofline: products {1e3 * products:.0f} ms, all else {others.total() / products:.2f} times that:",
            "    " + ", ".join(f"{name} {time / products:.2f}" for name, time in others.most_common(9)),
            f"GiB in collectives: {self.collectives}",
        ]
        return "\n".join(lines)


def trace(cards, config, ranks, rank, prompt_tokens, response_tokens, groups):
    sequences = one_rank.even_groups(groups, config.rollout.samples_per_prompt, prompt_tokens, response_tokens)
    with (
        Roofline(LARGEST_COMPUTED_ELEMENTS).everywhere() as mode,
        one_rank.lone_trainer(config, ranks, rank) as trainer,
    ):
        mode.experts = getattr(trainer.model.architecture.experts, "count", None)
        resting = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        cards.launches = cards.waits = 0
        mode.seconds.clear()
        microbatches = one_rank.accumulate(trainer, config, sequences)
        launches, waits, seconds = cards.launches, cards.waits, mode.seconds.copy()
        trainer.optim_step(0.0)
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        Residency(trainer).offload()

    stage = rank * config.parallel.pipeline // ranks
    largest = max(microbatches, key=lambda microbatch: len(microbatch.tokens))
    gathered_keys = 0 if largest.key_index is None else len(largest.key_index)
    load = Load(len(largest.tokens), gathered_keys, len(largest.targets), len(microbatches))
    layers = "transformer_engine" if trainer.model.backend.transformer_engine else "local"
    as_run = config.model_copy(update={"model": config.model.model_copy(update={"layers": layers})})

    def estimate(load):
        return stage_memory(as_run, trainer.model.architecture, ranks, load)[stage].total_gib - RUNTIME_GIB

    return Trace(
        backend=trainer.model.backend.description,
        stage=stage,
        microbatches=len(microbatches),
        tokens=len(largest.tokens),
        keys=sum(largest.key_lengths),
        resting=resting / GIB,
        peak=peak / GIB,
        reserved=reserved / GIB,
        estimate=estimate(load),
        fullest_estimate=estimate(None),
        reserved_after_offload=torch.cuda.memory_reserved() / GIB,
        pinned=cards.peak_pinned / GIB,
        launches=launches // len(microbatches),
        waits=waits // len(microbatches),
        seconds=seconds,
        collectives={name: round(size / GIB, 2) for name, size in mode.collective_bytes.items()},
    )
