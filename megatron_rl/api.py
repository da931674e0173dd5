"""The policy for use from Python, without the rest of the training job."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms.batch import TrainTurn, normalise
from megatron_rl.algorithms.loss_config import Loss, bind_loss
from megatron_rl.algorithms.loss_probe import require_tokens_apart
from megatron_rl.algorithms.objective import Objective, TokenInputs
from megatron_rl.config.cuda_settings import order_kernel_launches
from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import AdamConfig, Aggregation, ModelConfig, ParallelConfig, RunConfig, TrainConfig
from megatron_rl.data.packing import deal_to_replicas
from megatron_rl.data.trajectory import token_ids
from megatron_rl.models.families import read_architecture
from megatron_rl.models.hf_folder import require_empty
from megatron_rl.models.hub import download_model
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.planning.checks import layout_conflicts, rank_conflicts
from megatron_rl.policy.startup import start_engine
from megatron_rl.policy.statistics import Statistics
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.world import World

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine

DISCARDED = "The gradient since the last optim_step was incomplete, and has been discarded."
_join_once = functools.cache(World.join)


@dataclass(frozen=True)
class Sample:
    """Only the response is trained. `advantage` and `weight` are one number, or one for each response token."""

    prompt: Sequence[int]
    response: Sequence[int]
    advantage: float | Sequence[float] = 0.0
    old_logprobs: Sequence[float] | None = None  # by default the policy's own, so that every ratio is 1
    weight: float | Sequence[float] = 1.0


@dataclass(frozen=True)
class _Unfailing(Objective):
    """Keeps a loss's error for later, so that every rank finishes the schedule and none is left waiting."""

    errors: list[Exception] = dataclasses.field(default_factory=list)

    def __call__(self, inputs: TokenInputs, rows: slice, logprobs: Tensor, *others: Tensor) -> Tensor:  # type: ignore[override]
        try:
            if not self.errors:
                return super().__call__(inputs, rows, logprobs, *others)
        except Exception as error:
            self.errors.append(error)
        return 0 * logprobs.sum()


def _floats(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values.detach().float().cpu() if isinstance(values, Tensor) else values, dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, not {excerpt(values)}") from None


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.isfinite(value)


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
        WeightFiles(folder, read_architecture(folder)).verify(world)
        self._probed: list[Loss] = []
        self._open_engine: Engine | None = start_engine(world, folder, model, layout, settings, adam, temperature)
        Policy._open = True

    _open = False

    @property
    def _engine(self) -> "Engine":
        if self._open_engine is None:
            raise InputError("this Policy is closed; make a new one")
        return self._open_engine

    def forward_backward(
        self,
        batch: Iterable[Sample],
        loss_fn: str | Callable[..., torch.Tensor] = "ppo",
        loss_fn_config: dict[str, Any] | None = None,
        *,
        aggregation: Aggregation = "token_mean",
        entropy_coef: float = 0.0,
    ) -> dict[str, float]:
        """Adds the gradient of the batch's loss to that of earlier calls, and returns the loss and statistics."""
        if aggregation not in get_args(Aggregation):
            raise InputError(f"aggregation must be one of {', '.join(get_args(Aggregation))}, not {aggregation!r}")
        if not _is_number(entropy_coef):
            raise InputError(f"entropy_coef must be a finite number, not {excerpt(entropy_coef)}")
        engine, loss, turns = self._engine, bind_loss(loss_fn, loss_fn_config or {}), self._turns(batch)
        if len({turn.old_logprobs is None for turn in turns}) != 1:
            raise InputError("a batch needs at least one sample, and old_logprobs on all of them or on none")
        if not any(loss.function is probed.function for probed in self._probed):
            require_tokens_apart(loss, engine.world.device)
            self._probed = [*self._probed[-7:], loss]
        normalise(turns, aggregation)
        statistics, objective = Statistics(engine.world), _Unfailing(loss, entropy_coef)
        try:
            engine.accumulate(self._own(turns), objective, statistics)
        except InputError:  # it has refused to begin
            raise
        except BaseException as error:  # such as a lack of memory
            engine.clear_gradient()
            error.add_note(DISCARDED)
            raise
        if failures := [text for text in engine.world.all_gather(list(map(repr, objective.errors))) if text]:
            engine.discard_gradient()
            failure = objective.errors[0] if objective.errors else RuntimeError(f"on another rank: {failures[0][0]}")
            failure.add_note(DISCARDED)
            raise failure
        return {name.removeprefix("train/"): value for name, value in statistics.metrics().items()}

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Takes one clipped AdamW step and clears the gradient. A non-finite gradient is `skipped`."""
        if lr is not None and not (_is_number(lr) and lr >= 0):
            raise InputError(f"lr must be a finite number of at least 0, not {excerpt(lr)}")
        norm = self._engine.optim_step(self._engine.optimizer.adam.lr if lr is None else float(lr))
        return {"grad_norm": norm, "skipped": not math.isfinite(norm)}

    def logprobs(self, batch: Iterable[Sample]) -> list[list[float]]:
        """Of each sample's response tokens."""
        engine, turns = self._engine, self._turns(batch)
        own = self._own(turns)
        scored = {turn.trajectory: values for turn, values in zip(own, engine.logprobs(own))}
        for other in engine.world.all_gather(scored if engine.leads_replica else {}):
            scored |= other
        return [scored[index].tolist() for index in range(len(turns))]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and tokenizer into a new Hugging Face folder."""
        require_empty(target := Path(path).expanduser().resolve())
        self._engine.world.barrier()
        self._engine.export(target)

    def close(self) -> None:
        """Releases the process groups, so that another Policy can be made."""
        if self._open_engine:
            self._open_engine.close()
            self._open_engine, Policy._open = None, False

    def _own(self, turns: list[TrainTurn]) -> list[TrainTurn]:
        engine = self._engine
        shares = deal_to_replicas(turns, len(engine.replica_ranks), engine.architecture, engine.train.share_prefixes)
        return shares[engine.replica]

    def _turns(self, batch: Iterable[Sample]) -> list[TrainTurn]:
        vocab_size, positions = self._engine.architecture.vocab_size, self._engine.architecture.max_positions
        groups: dict[bytes, int] = {}
        turns = []
        if isinstance(batch, Sample):
            raise InputError("a batch is a list of samples; put this one into a list")
        for index, sample in enumerate(batch):
            if not all(hasattr(sample, field.name) for field in dataclasses.fields(Sample)):
                raise InputError(f"batch[{index}] must be a Sample, not {excerpt(sample)}")
            prompt = token_ids(sample.prompt, f"batch[{index}].prompt", vocab_size)
            response = token_ids(sample.response, f"batch[{index}].response", vocab_size)
            if (length := len(prompt) + len(response)) > positions + 1:  # the last token is never read
                raise InputError(f"batch[{index}] has {length} tokens, over the model's {positions} positions")
            turn = TrainTurn(prompt, response, group=groups.setdefault(prompt.tobytes(), len(groups)), trajectory=index)
            for name in ("advantage", "weight", "old_logprobs"):
                if getattr(sample, name) is not None:
                    values = _floats(getattr(sample, name), f"batch[{index}].{name}")
                    if values.shape not in ((), response.shape):
                        raise InputError(f"batch[{index}].{name} needs {len(response)} values, one a response token")
                    setattr(turn, name, values)
            if not np.all(np.asarray(turn.weight) >= 0):
                raise InputError(f"batch[{index}].weight must be 0 or more; put the sign in the advantage")
            if turn.old_logprobs is not None and np.any(~np.isfinite(turn.old_logprobs) & np.greater(turn.weight, 0)):
                raise InputError(f"batch[{index}].old_logprobs must be finite wherever the weight is above 0")
            turns.append(turn)
        return turns
