"""Makes sure that a user's loss treats each token alone.

It is called on whichever tokens a chunk happens to hold, so anything else would depend on the layout.
"""

import torch
from torch import Tensor

from megatron_rl.algorithms.loss_config import Loss
from megatron_rl.algorithms.losses import LOSS_INPUTS, LOSSES, WITH_GRADIENT
from megatron_rl.data.columns.token_sets import TOPS, TopTokens
from megatron_rl.runtime.errors import InputError

TOKENS = 12
KEPT = 5
MIXES_TOKENS = (
    "mixes tokens, as a mean, a normalisation or a shift over its inputs does. It is called on chunks of a batch, so "
    "its result would depend on the layout. Compute each token's loss from that token's values alone; turn_log_ratio "
    "holds a turn's mean, and aggregation divides the sum"
)


def require_tokens_apart(loss: Loss, device: torch.device, widths: dict[TopTokens, int]) -> None:
    if loss.function in LOSSES.values():
        return
    first = _plausible_inputs(widths, seed=0)
    second = _plausible_inputs(widths, seed=1)
    other_neighbours = {name: torch.cat([first[name][:KEPT], second[name][KEPT:]]) for name in first}
    alone = {name: values[:KEPT] for name, values in first.items()}

    def agrees(inputs: dict[str, Tensor], seed: int = 0) -> bool:
        got = _first_tokens(loss, inputs, device, seed)
        return got.shape == expected.shape and got.allclose(expected, rtol=1e-4, atol=1e-6, equal_nan=True)

    expected = _first_tokens(loss, first, device, seed=0)
    if not agrees(first):  # it keeps a state of its own, so nothing can be concluded
        return
    draws_random_numbers = not agrees(first, seed=1)  # which then depend on the number of tokens
    if not agrees(other_neighbours) or not (draws_random_numbers or agrees(alone)):
        raise InputError(f"{getattr(loss.function, '__name__', 'the loss')} {MIXES_TOKENS}")


def _plausible_inputs(widths: dict[TopTokens, int], seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    values = {name: torch.rand(TOKENS, generator=generator) for name in LOSS_INPUTS}
    logprobs = -(1 + 3 * seed) * values["logprobs"] - 0.3
    for top in TOPS:
        width = widths.get(top, 1)
        logits = torch.randn(TOKENS, width + 1, generator=generator).sort(descending=True).values
        values[top.tokens] = torch.randint(100, (TOKENS, 1), generator=generator) + torch.arange(width)
        values[top.logprobs] = logits.log_softmax(1)[:, :-1]
        values[top.scored] = (logits + 0.5 * torch.randn(logits.shape, generator=generator)).log_softmax(1)[:, :-1]
    return values | {
        "logprobs": logprobs,
        "old_logprobs": logprobs + 0.5 * values["old_logprobs"] - 0.25,
        "ref_logprobs": logprobs + 0.5 * values["ref_logprobs"] - 0.25,
        "sampler_logprobs": logprobs + 0.2 * values["sampler_logprobs"] - 0.1,
        "advantages": (2 + 3 * seed) * (values["advantages"] - 0.5),
        "entropy": (1 + 3 * seed) * values["entropy"],
        "turn_log_ratio": 0.2 * values["turn_log_ratio"] - 0.1,
    }


def _first_tokens(loss: Loss, inputs: dict[str, Tensor], device: torch.device, seed: int) -> Tensor:
    """Their losses and metrics, and the gradients of the summed loss for what the head computes."""
    inputs = {name: values.to(device, copy=True) for name, values in inputs.items()}
    leaves = [inputs[name].requires_grad_() for name in WITH_GRADIENT]
    with torch.enable_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.random.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        losses, metrics = loss(**inputs)
        if not losses.requires_grad:
            raise InputError("the loss has no gradient; it must depend on logprobs or entropy without detaching them")
        gradients = torch.autograd.grad(losses.sum(), leaves, allow_unused=True, materialize_grads=True)
    results = [losses.detach().float(), *gradients, *(values.float() for values in metrics.values())]
    return torch.cat([values[:KEPT].flatten() for values in results])
