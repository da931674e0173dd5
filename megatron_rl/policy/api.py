"""The policy for use from Python, without the rest of the training job."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from megatron_rl.algorithms.batch import TrainTurn, normalise
from megatron_rl.algorithms.loss_config import bind_loss
from megatron_rl.algorithms.objective import Objective
from megatron_rl.config.architecture import download_model, read_architecture
from megatron_rl.config.checks import layout_conflicts, rank_conflicts
from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import AdamConfig, Aggregation, ModelConfig, ParallelConfig, RunConfig, TrainConfig
from megatron_rl.cuda_settings import order_kernel_launches
from megatron_rl.errors import InputError
from megatron_rl.policy.hf_folder import require_empty
from megatron_rl.policy.packing import deal_to_replicas
from megatron_rl.policy.startup import start_engine
from megatron_rl.policy.statistics import Statistics
from megatron_rl.trajectory import token_ids
from megatron_rl.world import World

_join_once = functools.cache(World.join)


@dataclass(frozen=True)
class Sample:
    """Only the response is trained. `advantage` and `weight` are one number, or one for each response token."""

    prompt: Sequence[int]
    response: Sequence[int]
    advantage: float | Sequence[float] = 0.0
    old_logprobs: Sequence[float] | None = None  # by default the policy's own, so that every ratio is 1
    weight: float | Sequence[float] = 1.0


class Policy:
    """A Hugging Face model on Megatron-Core. Under torchrun, every rank makes the same calls with the same batch.

    `parallel`, `optimizer` and `train` take the keys of the config sections of those names.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: Literal["float32", "bfloat16"] = "bfloat16",
        device: Literal["auto", "cpu", "cuda"] = "auto",
        layers: Literal["auto", "transformer_engine", "local"] = "auto",
        temperature: float = 1.0,
        parallel: dict[str, Any] | None = None,
        optimizer: dict[str, Any] | None = None,
        train: dict[str, Any] | None = None,
    ) -> None:
        model = parse_section(ModelConfig, "", {"path": os.fspath(path), "dtype": dtype, "layers": layers})
        layout = parse_section(ParallelConfig, "parallel", parallel or {})
        adam = parse_section(AdamConfig, "optimizer", optimizer or {})
        settings = parse_section(TrainConfig, "train", train or {})
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be above 0, not {temperature}")
        folder = download_model(model.path)
        order_kernel_launches(layout)
        world = _join_once(parse_section(RunConfig, "", {"device": device}).device)
        if findings := [*rank_conflicts(layout, world.size), *layout_conflicts(layout, read_architecture(folder))]:
            raise InputError("\n".join(f"{keys.split()[0]}: {message}" for keys, message in findings))
        if Policy._open:
            raise InputError("Megatron allows one Policy at a time in a process; close() the other first")
        self._engine = start_engine(world, folder, model, layout, settings, adam, temperature)
        Policy._open = True

    _open = False

    def forward_backward(
        self,
        batch: Sequence[Sample],
        loss_fn: str | Callable[..., torch.Tensor] = "ppo",
        loss_fn_config: dict[str, Any] | None = None,
        *,
        aggregation: Aggregation = "token_mean",
        entropy_coef: float = 0.0,
    ) -> dict[str, float]:
        """Adds the gradient of the batch's loss to that of earlier calls, and returns the loss and statistics."""
        if aggregation not in get_args(Aggregation):
            raise InputError(f"aggregation must be one of {', '.join(get_args(Aggregation))}, not {aggregation!r}")
        objective = Objective(bind_loss(loss_fn, loss_fn_config or {}), entropy_coef)
        if len({sample.old_logprobs is None for sample in batch}) != 1:
            raise InputError("a batch needs at least one sample, and old_logprobs on all of them or on none")
        turns = self._turns(batch)
        normalise(turns, aggregation)
        statistics = Statistics(self._engine.world)
        self._engine.accumulate(self._own(turns), objective, statistics)
        return {name.removeprefix("train/"): value for name, value in statistics.metrics().items()}

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Takes one clipped AdamW step and clears the gradient. A non-finite gradient is `skipped`."""
        norm = self._engine.optim_step(self._engine.optimizer.adam.lr if lr is None else lr)
        return {"grad_norm": norm, "skipped": not math.isfinite(norm)}

    def logprobs(self, batch: Sequence[Sample]) -> list[list[float]]:
        """Of each sample's response tokens."""
        engine, own = self._engine, self._own(self._turns(batch))
        scored = {turn.trajectory: values for turn, values in zip(own, engine.logprobs(own))}
        for other in engine.world.all_gather(scored if engine.leads_replica else {}):
            scored |= other
        return [scored[index].tolist() for index in range(len(batch))]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and tokenizer into a new Hugging Face folder."""
        require_empty(Path(path))
        self._engine.world.barrier()
        self._engine.export(Path(path).resolve())

    def close(self) -> None:
        """Releases the process groups, so that another Policy can be made."""
        self._engine.close()
        Policy._open = False

    def _own(self, turns: list[TrainTurn]) -> list[TrainTurn]:
        engine = self._engine
        shares = deal_to_replicas(turns, len(engine.replica_ranks), engine.architecture, engine.train.share_prefixes)
        return shares[engine.replica]

    def _turns(self, batch: Sequence[Sample]) -> list[TrainTurn]:
        vocab_size = self._engine.architecture.vocab_size
        groups: dict[bytes, int] = {}
        turns = []
        for index, sample in enumerate(batch):
            prompt = token_ids(sample.prompt, f"batch[{index}].prompt", vocab_size)
            response = token_ids(sample.response, f"batch[{index}].response", vocab_size)
            turn = TrainTurn(prompt, response, group=groups.setdefault(prompt.tobytes(), len(groups)), trajectory=index)
            for name in ("advantage", "weight", "old_logprobs"):
                if getattr(sample, name) is not None:
                    values = np.asarray(getattr(sample, name), dtype=np.float32)
                    if values.shape not in ((), response.shape):
                        raise InputError(f"batch[{index}].{name} needs {len(response)} values, one a response token")
                    setattr(turn, name, values)
            if not np.all(np.asarray(turn.weight) >= 0):
                raise InputError(f"batch[{index}].weight must be 0 or more; put the sign in the advantage")
            turns.append(turn)
        return turns
