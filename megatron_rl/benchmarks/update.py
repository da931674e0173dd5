"""One step's trainer work, beside a plain transformers trainer and the usual Megatron path, a gain at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.algorithms.batch import TrainTurn, training_turns
from megatron_rl.algorithms.losses import ppo
from megatron_rl.benchmarks.harness import Bench, Table
from megatron_rl.benchmarks.head import megatron_scores
from megatron_rl.benchmarks.synthetic import TINY_CONFIG, random_trajectories, write_random_model
from megatron_rl.config.schema import AdamConfig, AlgorithmConfig, ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.models.published import PUBLISHED_CONFIGS
from megatron_rl.policy.startup import start_engine
from megatron_rl.policy.statistics import Statistics
from megatron_rl.policy.update import Updater
from megatron_rl.runtime.errors import InputError

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine

SAMPLES = 8


def _llama(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, vocab: int) -> dict[str, Any]:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return TINY_CONFIG | dict(zip(keys, (layers, hidden, ffn, heads, kv_heads))) | {"vocab_size": vocab}


class Shape(NamedTuple):
    model: dict[str, Any]
    groups: int  # on CPU; a GPU takes four times as many
    tied_groups: int
    prompt: int
    response: int


SMOLLM2_135M = _llama(30, 576, 1536, 9, 3, 49152)
SHAPES = {
    "prompt-heavy": Shape(_llama(6, 384, 1024, 6, 2, 32000), 4, 1, 250, 125),
    "response-heavy": Shape(_llama(6, 384, 1024, 6, 2, 32000), 2, 0, 64, 512),
    "smollm2-135m": Shape(SMOLLM2_135M, 2, 0, 64, 48),
    "qwen3-0.6b": Shape(PUBLISHED_CONFIGS["Qwen/Qwen3-0.6B"], 4, 1, 1024, 512),
    "small": Shape(TINY_CONFIG, 4, 1, 20, 10),
}


def random_engine(bench: Bench, config: dict[str, Any], train: TrainConfig) -> "Engine":
    write_random_model(folder := bench.scratch / "model", config, getattr(torch, bench.dtype))
    model = ModelConfig(path=str(folder), dtype=bench.dtype)
    return start_engine(bench.world, folder, model, ParallelConfig(), train, AdamConfig(), 1.0)


def run(bench: Bench) -> Iterator[Table]:
    usual = ["small"] if bench.small else list(SHAPES)[: 4 if bench.on_gpu else 3]
    if unknown := set(bench.shapes) - set(SHAPES):
        raise InputError(f"--shape {', '.join(unknown)}: choose from {', '.join(SHAPES)}")
    for name in bench.shapes or usual:
        shape, scale = SHAPES[name], 4 if bench.on_gpu else 1
        groups, tied = shape.groups * scale, shape.tied_groups * scale
        batch = random_trajectories(shape.model["vocab_size"], groups, SAMPLES, shape.prompt, shape.response, tied)
        train = TrainConfig(max_tokens_per_microbatch=8192 if bench.on_gpu else 2048)
        engine = random_engine(bench, shape.model, train)
        contenders = _contenders(engine, batch)
        expected = next(iter(contenders.values()))()
        for label, contender in list(contenders.items())[1:]:
            bench.require_close(label, contender(), expected)
        rows = bench.measure(contenders)  # type: ignore[arg-type]
        times = [row.median_seconds for row in rows.values()]
        gains = ", ".join(f"{label[2:]} {a / b:.2f}×" for label, a, b in zip(list(rows)[2:], times[1:], times[2:]))
        notes = [
            f"each gain: {gains}",
            f"in all: {times[0] / times[-1]:.2f}× transformers, {times[1] / times[-1]:.2f}× Megatron",
        ]
        title = (
            f"{groups} groups of {SAMPLES} ({tied} tied), prompts near {shape.prompt}, responses near {shape.response}"
        )
        yield Table(f"update, {name}: {title}, {bench.dtype}", rows, notes)
        engine.close()


def _contenders(engine: "Engine", batch: list[Trajectory]) -> dict[str, Callable[[], list[float]]]:
    """Each returns its gradient norm and loss. The rate is 0, so that all see the same weights."""
    updater, train = Updater(engine, AlgorithmConfig()), engine.train

    def configure(skip: bool = False, share: bool = False) -> list[TrainTurn]:
        engine.train = train.model_copy(update={"skip_zero_gradient": skip, "share_prefixes": share})
        return training_turns(batch, updater.algorithm)

    def with_old_pass() -> list[float]:
        turns, statistics = configure(), Statistics(engine.world)
        for turn, logprobs in zip(turns, engine.logprobs(turns)):
            turn.old_logprobs = logprobs
        engine.accumulate(turns, updater.objective, statistics)
        return [engine.optim_step(0.0), statistics.metrics()["train/loss"]]

    def ours(**gains: bool) -> list[float]:
        configure(**gains)
        metrics = updater(batch, 0.0)
        return [metrics["train/grad_norm"], metrics["train/loss"]]

    plain = _transformers_step(engine.folder, engine.world.device, engine.model.dtype, train.max_tokens_per_microbatch)
    return {
        "transformers": lambda: plain(configure()),
        "usual Megatron path": lambda: _usual_megatron_step(engine, configure()),
        "+ fused head": with_old_pass,
        "+ no old-logprob pass": ours,
        "+ tied groups skipped": lambda: ours(skip=True),
        "+ shared prefixes": lambda: ours(skip=True, share=True),
    }


def _summed_loss(turns: list[TrainTurn], logprobs: Tensor, old: Tensor) -> Tensor:
    advantages = np.repeat([turn.advantage for turn in turns], [len(turn.response) for turn in turns])
    return ppo(logprobs, old, torch.as_tensor(advantages).to(logprobs)).sum() * turns[0].scale


def _usual_megatron_step(engine: "Engine", turns: list[TrainTurn]) -> list[float]:
    """The same model, schedule and optimizer, with a separate old-logprob pass and logits for every token."""
    packed = engine.microbatches(turns, passes=4)
    widened = [dataclasses.replace(batch, rows=np.arange(len(batch.tokens))) for batch in packed]
    responses = {id(wide): torch.from_numpy(batch.rows).to(engine.world.device) for wide, batch in zip(widened, packed)}
    old: dict[int, Tensor] = {}
    losses = []

    def score(microbatch: Microbatch, head: Any) -> Tensor:
        rows = responses[id(microbatch)]
        targets = rows.new_zeros(len(head.hidden)).index_put_((rows,), head.targets)
        vocab_size = engine.architecture.vocab_size
        weight = head.weight[:vocab_size] if len(head.weight) > vocab_size else head.weight
        logits = (head.hidden @ weight.T).float()
        logprobs = megatron_scores(logits, targets, with_entropy=torch.is_grad_enabled())[0][rows]
        losses.append(_summed_loss(microbatch.turns, logprobs, old.setdefault(id(microbatch), logprobs)))
        return losses[-1]

    with torch.no_grad():
        engine.run_schedule(widened, score, forward_only=True)
    losses.clear()
    engine.run_schedule(widened, score, forward_only=False)
    engine.has_gradient = True
    return [engine.optim_step(0.0), float(torch.stack(losses).sum().detach())]


def _transformers_step(folder: Path, device: torch.device, dtype: str, budget: int) -> Callable[..., list[float]]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    adam = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def score(turns: list[TrainTurn]) -> Tensor:
        sequences = [torch.from_numpy(np.concatenate([turn.prompt, turn.response])).long() for turn in turns]
        ids = pad_sequence(sequences, batch_first=True).to(device)  # on the right, so no mask is needed
        logprobs = model(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1)
        if torch.is_grad_enabled():
            (logprobs.detach().exp() * logprobs.detach()).sum(-1)  # the entropy, which every trainer logs
        picked = logprobs.gather(2, ids[:, 1:, None])[..., 0]
        return torch.cat([row[len(turn.prompt) - 1 :][: len(turn.response)] for row, turn in zip(picked, turns)])

    def step(turns: list[TrainTurn]) -> list[float]:
        turns = sorted(turns, key=lambda turn: len(turn.prompt) + len(turn.response))  # for little padding
        size = max(budget // (len(turns[-1].prompt) + len(turns[-1].response)), 1)
        microbatches, total = [turns[start : start + size] for start in range(0, len(turns), size)], 0.0
        with torch.no_grad():
            olds = [score(microbatch) for microbatch in microbatches]
        for microbatch, old in zip(microbatches, olds):
            (loss := _summed_loss(microbatch, score(microbatch), old)).backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        adam.step()
        adam.zero_grad()
        return [norm, total]

    return step
