"""Runs the fused head on the last stage's hidden states, in place of Megatron's output layer."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megatron_rl.algorithms.objective import Objective, TokenInputs
from megatron_rl.data.microbatch import Microbatch
from megatron_rl.kernels.head import HeadResult, HeadSettings, fused_head


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass
class HeadInputs:
    hidden: Tensor  # [scored rows, H], whole on every tensor rank
    weight: Any
    targets: Tensor

    @classmethod
    def select(
        cls, microbatch: Microbatch, hidden_states: Tensor, output_layer: Any, output_weight: Any, config: Any, **_: Any
    ) -> "HeadInputs":
        """The keywords are those of GPTModel's `output_processor`."""
        weight = output_layer.weight if output_weight is None else output_weight
        ensure_params_ready([weight])  # the layer's own forward hook would have awaited an overlapped gather
        group, device = parallel_state.get_tensor_model_parallel_group(), hidden_states.device
        hidden, rows = hidden_states.squeeze(1), on_device(microbatch.rows, device)
        # Either way, the backward pass sums the vocabulary shards' gradients.
        if config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, group=group).index_select(0, rows)
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden.index_select(0, rows), group=group)
        return cls(hidden, weight, on_device(microbatch.targets, device))

    def logprobs(self, settings: HeadSettings) -> Tensor:
        return fused_head(self.hidden, self.weight, self.targets, settings).logprobs


def token_inputs(microbatch: Microbatch, device: torch.device) -> TokenInputs:
    def column(name: str) -> Any:
        values = [getattr(turn, name) for turn in microbatch.turns]
        if any(value is None for value in values):
            return None
        spread = [np.broadcast_to(value, len(turn.response)) for value, turn in zip(values, microbatch.turns)]
        return on_device(np.concatenate([[], *spread], dtype=np.float32)[microbatch.held], device)

    return TokenInputs(*map(column, ("advantage", "weight", "scale", "old_logprobs", "sampler_logprobs")))


def train_head(
    head: HeadInputs, microbatch: Microbatch, inputs: TokenInputs, objective: Objective, settings: HeadSettings
) -> tuple[HeadResult, Tensor]:
    """Adds the head's gradient into `main_grad`. Also returns each token's turn-mean log ratio, where needed."""
    turn_log_ratio = torch.zeros_like(inputs.weights)
    bounds, means = None, None
    if "turn_log_ratio" in objective.loss.inputs and inputs.old_logprobs is not None and microbatch.turns:
        means = _TurnMeans(microbatch, inputs.old_logprobs)
        context = parallel_state.get_context_parallel_group()
        if context.size() == 1:
            bounds = _whole_turn_bounds(microbatch.turn_bounds, settings.rows_per_chunk(head.weight))
        if bounds is None:  # some turn is split, so its mean costs a pass of its own
            turn_log_ratio, means = means(slice(None), head.logprobs(settings), context), None

    def chunk_loss(rows: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
        if means is not None:
            turn_log_ratio[rows] = means(rows, logprobs.detach())
        return objective(inputs, rows, logprobs, entropy, turn_log_ratio[rows])

    result = fused_head(
        head.hidden,
        head.weight,
        head.targets,
        settings,
        chunk_loss,
        head.weight.main_grad,
        entropy_grad=objective.differentiates_entropy,
        bounds=bounds,
    )
    return result, turn_log_ratio


class _TurnMeans:
    def __init__(self, microbatch: Microbatch, old_logprobs: Tensor) -> None:
        lengths = np.diff(microbatch.turn_bounds)
        self.old_logprobs, self.lengths = old_logprobs, on_device(lengths, old_logprobs.device)
        self.turns = on_device(np.repeat(np.arange(len(lengths)), lengths)[microbatch.held], old_logprobs.device)

    def __call__(self, rows: slice, logprobs: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        log_ratios = (logprobs - self.old_logprobs[rows]).nan_to_num(0).double()
        sums = log_ratios.new_zeros(len(self.lengths)).index_add_(0, self.turns[rows], log_ratios)
        if group is not None and group.size() > 1:
            dist.all_reduce(sums, group=group)
        return (sums / self.lengths).float()[self.turns[rows]]


def _whole_turn_bounds(turn_bounds: list[int], limit: int) -> list[int] | None:
    bounds = [0]
    while bounds[-1] < turn_bounds[-1]:
        bounds.append(turn_bounds[bisect_right(turn_bounds, bounds[-1] + limit) - 1])
        if bounds[-1] == bounds[-2]:
            return None
    return bounds


class AttachGradient(torch.autograd.Function):
    """Gives autograd the gradient that the head has already computed. The schedule never rescales the loss."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, result: HeadResult, signal_ready: bool) -> Tensor:
        ctx.hidden_grad, ctx.weight, ctx.signal_ready = result.hidden_grad, weight, signal_ready
        return result.loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:  # type: ignore[override]
        placeholder = None
        # An overlapped reduction waits for DDP's hook, which needs a gradient and then ignores it.
        # A weight that this chunk also embeds with gets a real one.
        if ctx.signal_ready and not getattr(ctx.weight, "zero_out_wgrad", False):
            ctx.weight.grad_added_to_main_grad = True
            placeholder = torch.empty_like(ctx.weight)
        return ctx.__dict__.pop("hidden_grad"), placeholder, None, None
