"""One step's trainer work, beside a plain transformers trainer and the usual Megatron path, a gain at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_rl.algorithms.losses import ppo
from megatron_rl.algorithms.minibatches import training_sequences
from megatron_rl.benchmarks.harness import Bench, Goal, Table
from megatron_rl.benchmarks.head import megatron_scores
from megatron_rl.benchmarks.synthetic import TINY_CONFIG, random_trajectories, write_random_model
from megatron_rl.config.schema import AdamConfig, AlgorithmConfig, ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.data.sequence import Sequence
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.models.published import PUBLISHED_CONFIGS
from megatron_rl.policy.stages import OldLogprobsFromTrainer
from megatron_rl.policy.startup import start_trainer
from megatron_rl.policy.update import Update
from megatron_rl.runtime.errors import InputError
from megatron_rl.tracking.performance import peak_flops

if TYPE_CHECKING:
    from megatron_rl.policy.trainer import Trainer

SAMPLES = 8
GOAL_SHAPE, GOAL_MFU_PERCENT = "qwen3-0.6b", 40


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


def random_trainer(bench: Bench, config: dict[str, Any], train: TrainConfig) -> "Trainer":
    write_random_model(folder := bench.scratch / "model", config, getattr(torch, bench.dtype))
    model = ModelConfig(path=str(folder), dtype=bench.dtype)
    return start_trainer(bench.world, folder, model, ParallelConfig(), train, AdamConfig(), 1.0)


def run(bench: Bench) -> Iterator[Table]:
    usual = ["small"] if bench.small else list(SHAPES)[: 4 if bench.on_gpu else 3]
    if unknown := set(bench.shapes) - set(SHAPES):
        raise InputError(f"--shape {', '.join(unknown)}: choose from {', '.join(SHAPES)}")
    for name in bench.shapes or usual:
        shape, scale = SHAPES[name], 4 if bench.on_gpu else 1
        groups, tied = shape.groups * scale, shape.tied_groups * scale
        batch = random_trajectories(shape.model["vocab_size"], groups, SAMPLES, shape.prompt, shape.response, tied)
        train = TrainConfig(max_tokens_per_microbatch=8192 if bench.on_gpu else 2048)
        trainer = random_trainer(bench, shape.model, train)
        contenders = _contenders(trainer, batch)
        expected = next(iter(contenders.values()))()
        for label, contender in list(contenders.items())[1:]:
            trainer.packer.take_work()
            bench.require_close(label, contender(), expected)
        flops = trainer.packer.take_work().flops  # of the last, which is what a job runs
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
        table = Table(f"update, {name}: {title}, {bench.dtype}", rows, notes)
        if name == GOAL_SHAPE and bench.on_gpu and (peak := peak_flops(bench.world.device)):
            table.goals.append(Goal("MFU", 100 * flops / times[-1] / peak, GOAL_MFU_PERCENT, "%", more_is_better=True))
        yield table
        trainer.groups.close()


def _contenders(trainer: "Trainer", batch: list[Trajectory]) -> dict[str, Callable[[], list[float]]]:
    """Each returns its gradient norm and loss. The rate is 0, so that all see the same weights."""
    algorithm, train = AlgorithmConfig(), trainer.packer.train

    def sequences(share: bool = False) -> list[Sequence]:
        trainer.packer.train = train.model_copy(update={"share_prefixes": share})
        return training_sequences(batch, algorithm)

    def ours(old_pass: bool = False, skip: bool = False, share: bool = False) -> list[float]:
        update = Update.of(trainer, algorithm, skips_idle_turns=skip)
        if old_pass:
            update.stages.append(OldLogprobsFromTrainer(trainer, first_minibatch=0))
        metrics = update.train(sequences(share), 0.0)
        return [metrics["train/grad_norm"], metrics["train/loss"]]

    model = trainer.model
    plain = _transformers_step(model.folder, model.world.device, model.dtype, train.max_tokens_per_microbatch)
    return {
        "transformers": lambda: plain(sequences()),
        "usual Megatron path": lambda: _usual_megatron_step(trainer, sequences()),
        "+ fused head": lambda: ours(old_pass=True),
        "+ no old-logprob pass": ours,
        "+ tied groups skipped": lambda: ours(skip=True),
        "+ shared prefixes": lambda: ours(skip=True, share=True),
    }


def _summed_loss(sequences: list[Sequence], logprobs: Tensor, old: Tensor) -> Tensor:
    advantages = np.concatenate([sequence["advantages"] for sequence in sequences])
    return ppo(logprobs, old, torch.as_tensor(advantages).to(logprobs)).sum() * float(sequences[0]["scales"][0])


def _usual_megatron_step(trainer: "Trainer", sequences: list[Sequence]) -> list[float]:
    """The same model, schedule and optimizer, with a separate old-logprob pass and logits for every token."""
    packed = trainer.packer.microbatches(sequences, passes=4)
    widened = [dataclasses.replace(batch, rows=np.arange(len(batch.tokens))) for batch in packed]
    responses = {wide: torch.from_numpy(batch.rows).to(trainer.world.device) for wide, batch in zip(widened, packed)}
    old: dict[Microbatch, Tensor] = {}
    losses = []

    def score(microbatch: Microbatch, head: Any) -> Tensor:
        rows = responses[microbatch]
        targets = rows.new_zeros(len(head.hidden)).index_put_((rows,), head.targets)
        vocab_size = trainer.model.architecture.vocab_size
        weight = head.weight[:vocab_size] if len(head.weight) > vocab_size else head.weight
        logits = (head.hidden @ weight.T).float()
        logprobs = megatron_scores(logits, targets, with_entropy=torch.is_grad_enabled())[0][rows]
        losses.append(_summed_loss(microbatch.sequences, logprobs, old.setdefault(microbatch, logprobs)))
        return losses[-1]

    with torch.no_grad():
        trainer.model.run(widened, score, forward_only=True)
    losses.clear()
    trainer.model.run(widened, score, forward_only=False)
    trainer.has_gradient = True
    return [trainer.optim_step(0.0), float(torch.stack(losses).sum().detach())]


def _transformers_step(folder: Path, device: torch.device, dtype: str, budget: int) -> Callable[..., list[float]]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    adam = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def score(sequences: list[Sequence]) -> Tensor:
        rows = [torch.from_numpy(sequence.tokens).long() for sequence in sequences]
        ids = pad_sequence(rows, batch_first=True).to(device)  # on the right, so no mask is needed
        logprobs = model(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1)
        if torch.is_grad_enabled():
            (logprobs.detach().exp() * logprobs.detach()).sum(-1)  # the entropy, which every trainer logs
        picked = logprobs.gather(2, ids[:, 1:, None])[..., 0]
        responses = [row[: len(s.inputs)][-s.target_count :] for row, s in zip(picked, sequences)]  # each has one turn
        return torch.cat(responses)

    def step(sequences: list[Sequence]) -> list[float]:
        ordered = sorted(sequences, key=lambda sequence: len(sequence.tokens))  # for little padding
        size = max(budget // len(ordered[-1].tokens), 1)
        microbatches, total = [ordered[start : start + size] for start in range(0, len(ordered), size)], 0.0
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
