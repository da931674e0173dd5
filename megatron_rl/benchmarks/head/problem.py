"""The work that every head does: a PPO loss, the entropy and both gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_rl.algorithms.losses import ppo
from megatron_rl.benchmarks.contest import Contender
from megatron_rl.kernels.head import HeadSettings, fused_head

TEMPERATURE = 0.7
TURN_TOKENS = 128

# From the hidden states and the weight to the loss and any entropy.
type Forward = Callable[[Tensor, Tensor], tuple[Tensor, object]]


class Problem:
    """A contender returns the gradients of the hidden states and of the weight."""

    def __init__(self, tokens: int, hidden: int, vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self.hidden = torch.randn(tokens, hidden, device=device, dtype=dtype)
        self.weight = torch.randn(vocab, hidden, device=device, dtype=dtype) / hidden**0.5
        self.targets = torch.randint(vocab, (tokens,), device=device)
        self.advantages = torch.randn(tokens // TURN_TOKENS, device=device).repeat_interleave(TURN_TOKENS)
        self.main_grad = torch.zeros(vocab, hidden, device=device)
        self.settings = HeadSettings(vocab, TEMPERATURE)
        # Ratios are kept away from the clipping edges, where bfloat16's rounding would flip a gradient.
        shifts = torch.tensor([0.0, 0.0, 0.0, 0.6], device=device).repeat(tokens // 4)
        self.old = fused_head(self.hidden, self.weight, self.targets, self.settings).logprobs + shifts

    def loss(self, logprobs: Tensor, rows: slice = slice(None)) -> Tensor:
        return ppo(logprobs, self.old[rows], self.advantages[rows]).sum() / len(self.old)

    def fused(self) -> tuple[Tensor, Tensor]:
        out = fused_head(
            self.hidden, self.weight, self.targets, self.settings, lambda rows, p, _: self.loss(p, rows), self.main_grad
        )
        assert out.hidden_grad is not None
        return out.hidden_grad, self.main_grad

    def by_autograd(self, forward: Forward) -> Contender:
        def run() -> tuple[Tensor, ...]:
            leaves = (self.hidden.detach().requires_grad_(), self.weight.detach().requires_grad_())
            return torch.autograd.grad(forward(*leaves)[0], leaves)

        return run

    def plain(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropy = plain_scores((hidden @ weight.T).float() / TEMPERATURE, self.targets)
        return self.loss(logprobs), entropy

    def bare_products(self) -> Callable[[], None]:
        logits = self.hidden.new_zeros(len(self.hidden), len(self.weight))
        hidden_grad = torch.zeros_like(self.hidden)
        weight_grad = torch.zeros_like(self.weight)

        def run() -> None:
            torch.mm(self.hidden, self.weight.T, out=logits)
            torch.mm(logits, self.weight, out=hidden_grad)
            torch.mm(logits.T, self.hidden, out=weight_grad)

        return run


def plain_scores(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logprobs and entropy from one softmax."""
    logprobs = logits.log_softmax(-1)
    entropy = -(logprobs.detach().exp() * logprobs.detach()).sum(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy
