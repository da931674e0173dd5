"""Other people's heads, called from their own packages. One that is not installed is left out with its ImportError."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.benchmarks.contest import Contest
from megatron_rl.benchmarks.head.problem import TEMPERATURE, TURN_TOKENS, Forward, Problem

LIGER_CHUNK_TOKENS = (1024, 2048, 4096, 8192)


def megatron_scores(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logprobs and entropy as Megatron-based trainers take them, on one rank."""
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    with torch.no_grad():
        entropy = logits.logsumexp(-1) - logits.softmax(-1).mul_(logits).sum(-1)
    return -vocab_parallel_cross_entropy(logits, targets, tp_group=dist.group.WORLD), entropy


def enter_torch(contest: Contest, problem: Problem) -> None:
    def linear_cross_entropy(hidden: Tensor, weight: Tensor) -> tuple[Tensor, None]:
        options = torch.nn.LinearCrossEntropyOptions()  # without options it is the plain computation
        scaled = hidden / TEMPERATURE
        losses = F.linear_cross_entropy(scaled, weight, problem.targets, reduction="none", options=options)
        return problem.loss(-losses.float()), None

    contest.enter("plain torch", problem.by_autograd(problem.plain))
    if not contest.bench.small:
        contest.enter("torch.compile", problem.by_autograd(torch.compile(problem.plain)))
    contest.enter("torch linear_cross_entropy (no entropy)", problem.by_autograd(linear_cross_entropy))


def enter_megatron(contest: Contest, problem: Problem) -> None:
    def forward(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropy = megatron_scores((hidden @ weight.T).float().div_(TEMPERATURE), problem.targets)
        return problem.loss(logprobs), entropy

    contest.enter("Megatron cross-entropy with entropy", problem.by_autograd(forward))


def enter_liger(contest: Contest, problem: Problem) -> None:
    """Liger has three heads that can give this gradient, and which is fastest depends on the device."""
    targets = problem.targets.view(-1, TURN_TOKENS)
    old = problem.old.view_as(targets)
    mask = torch.ones_like(old)
    advantages = problem.advantages[::TURN_TOKENS]

    def scaled_cross_entropy(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Head

        losses, entropy = Head.apply(hidden, weight, problem.targets, TEMPERATURE, return_entropy=True)
        return problem.loss(-losses), entropy

    def score_centering(chunk_tokens: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, object]:
        from liger_kernel.ops import ISCorrection, fused_linear_score_centering

        no_top_k = (targets.new_empty(*targets.shape, 0), old.new_empty(*old.shape, 0))
        return fused_linear_score_centering(
            *(hidden.view(*targets.shape, -1), weight, targets, mask, advantages, old, *no_top_k),
            score_center=False,  # which leaves PPO's gradient
            correction=ISCorrection(low=0.8, high=1.2, sign="ppo"),
            temperature=TEMPERATURE,
            num_items_in_batch=targets.numel(),
            chunk_size=chunk_tokens,
        )

    def grpo(chunk_tokens: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, object]:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        loss = LigerFusedLinearGRPOLoss(
            beta=0.0,
            compiled=not contest.bench.small,
            use_ref_model=False,
            chunk_size=chunk_tokens // TURN_TOKENS,
            loss_type="bnpo",
            temperature=TEMPERATURE,
        )
        return loss(hidden.view(*targets.shape, -1), weight, targets, mask, advantages, old_per_token_logps=old)

    sizes = sorted({min(size, targets.numel()) for size in LIGER_CHUNK_TOKENS})
    contest.enter("Liger scaled cross-entropy", problem.by_autograd(scaled_cross_entropy))
    for name, forward in {"Liger score centering": score_centering, "Liger GRPO (no entropy)": grpo}.items():
        settings = {f"chunks of {size:,}": problem.by_autograd(partial(forward, size)) for size in sizes}
        contest.enter_best(name, settings)


def enter_cut_cross_entropy(contest: Contest, problem: Problem) -> None:
    """By default it leaves small probabilities out of the gradient. That is other work, so it has a row of its own."""

    def with_filter(filter_eps: str | None) -> Forward:
        def forward(hidden: Tensor, weight: Tensor) -> tuple[Tensor, None]:
            from cut_cross_entropy import linear_cross_entropy

            scaled = hidden / TEMPERATURE
            losses = linear_cross_entropy(scaled, weight, problem.targets, reduction="none", filter_eps=filter_eps)
            return problem.loss(-losses), None

        return forward

    contest.enter("Cut Cross-Entropy (no entropy)", problem.by_autograd(with_filter(None)))
    contest.enter("Cut Cross-Entropy (no entropy, filtered)", problem.by_autograd(with_filter("high")))


def enter_verl(contest: Contest, problem: Problem) -> None:
    def forward(backward_method: str, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        _open_without_running("verl", "verl.utils")  # their __init__ files need Ray and much else
        from verl.utils.kernel import kernels
        from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

        kernels.set_backward_method(getattr(kernels.BackwardEnum, backward_method))
        logprobs, entropy = linear_cross_entropy(hidden, weight, problem.targets, TEMPERATURE, "none")
        return problem.loss(logprobs), entropy

    methods = {"the logits' gradient in slices": "_Split_Dlogits_N", "the logits' gradient whole": "_Total_Separate"}
    settings = {label: problem.by_autograd(partial(forward, method)) for label, method in methods.items()}
    contest.enter_best("verl linear_cross_entropy", settings)


def _open_without_running(*packages: str) -> None:
    """Makes the packages' modules importable."""
    for package in packages:
        if package in sys.modules:
            continue
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {package!r}")
        sys.modules[package] = importlib.util.module_from_spec(spec)


PEERS: dict[str, Callable[[Contest, Problem], None]] = {
    "torch": enter_torch,
    "megatron": enter_megatron,
    "liger": enter_liger,
    "cut-cross-entropy": enter_cut_cross_entropy,
    "verl": enter_verl,
}
