"""The fused head beside three bare matrix products and its peers: PPO loss, entropy and both gradients."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.algorithms.losses import ppo
from megatron_rl.benchmarks.harness import Bench, Goal, Table
from megatron_rl.config.schema import ModelConfig
from megatron_rl.kernels.head import HeadSettings, fused_head
from megatron_rl.policy.backend import prepare_backend

TEMPERATURE, TURN_TOKENS = 0.7, 128
GPU_SHAPE, GOAL_MILLISECONDS = (8192, 4096, 151936), 48  # tokens, hidden size and vocabulary

type Results = tuple[Tensor, Tensor, Tensor]  # the loss, and the gradients of the hidden states and the weight


class Problem:
    def __init__(self, tokens: int, hidden: int, vocab: int, bench: Bench) -> None:
        device, dtype = bench.world.device, getattr(torch, bench.dtype)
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

    def fused(self) -> Results:
        out = fused_head(
            self.hidden, self.weight, self.targets, self.settings, lambda rows, p, _: self.loss(p, rows), self.main_grad
        )
        assert out.hidden_grad is not None
        return out.loss, out.hidden_grad, self.main_grad

    def by_autograd(self, forward: Callable[[Tensor, Tensor], tuple[Tensor, object]]) -> Callable[[], Results]:
        def run() -> Results:
            hidden, weight = self.hidden.detach().requires_grad_(), self.weight.detach().requires_grad_()
            loss = forward(hidden, weight)[0]
            return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))  # type: ignore[return-value]

        return run

    def plain(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = ((hidden @ weight.T).float() / TEMPERATURE).log_softmax(-1)
        entropy = -(logprobs.detach().exp() * logprobs.detach()).sum(-1)
        return self.loss(logprobs.gather(1, self.targets[:, None])[:, 0]), entropy

    def megatron(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, object]:
        logprobs, entropy = megatron_scores((hidden @ weight.T).float().div_(TEMPERATURE), self.targets)
        return self.loss(logprobs), entropy

    def linear_cross_entropy(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, None]:
        options = torch.nn.LinearCrossEntropyOptions()  # without options it is the plain computation
        losses = F.linear_cross_entropy(hidden / TEMPERATURE, weight, self.targets, reduction="none", options=options)
        return self.loss(-losses.float()), None

    def liger(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, object]:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        grpo = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo", temperature=TEMPERATURE)
        targets, old = self.targets.view(-1, TURN_TOKENS), self.old.view(-1, TURN_TOKENS)
        turns, advantages = hidden.view(len(targets), TURN_TOKENS, -1), self.advantages[::TURN_TOKENS]
        return grpo(turns, weight, targets, torch.ones_like(old), advantages, old_per_token_logps=old)

    def bare_products(self) -> Callable[[], None]:
        logits = self.hidden.new_zeros(len(self.hidden), len(self.weight))
        hidden_grad, weight_grad = torch.zeros_like(self.hidden), torch.zeros_like(self.weight)

        def run() -> None:
            torch.mm(self.hidden, self.weight.T, out=logits)
            torch.mm(logits, self.weight, out=hidden_grad)
            torch.mm(logits.T, self.hidden, out=weight_grad)

        return run


def megatron_scores(logits: Tensor, targets: Tensor, with_entropy: bool = True) -> tuple[Tensor, Tensor | None]:
    """Logprobs and entropy as Megatron-based trainers take them, on one rank."""
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    with torch.no_grad():
        entropy = logits.logsumexp(-1) - logits.softmax(-1).mul_(logits).sum(-1) if with_entropy else None
    return -vocab_parallel_cross_entropy(logits, targets, tp_group=dist.group.WORLD), entropy


def run(bench: Bench) -> Iterator[Table]:
    prepare_backend(ModelConfig(path="none"), bench.world.device)
    tokens, hidden, vocab = (256, 32, 512) if bench.small else GPU_SHAPE if bench.on_gpu else (2048, 576, 49152)
    problem, notes = Problem(tokens, hidden, vocab, bench), []
    contenders: dict[str, Callable[[], object]] = {"three bare GEMMs": problem.bare_products()}
    contenders["three bare GEMMs"]()
    expected = problem.by_autograd(problem.plain)()
    bench.require_close("the fused head", problem.fused(), expected)
    contenders["fused head"] = problem.fused
    peers = {
        "plain torch": problem.plain,
        "torch.compile": None if bench.small else torch.compile(problem.plain),
        "Megatron cross-entropy with entropy": problem.megatron,
        "torch linear_cross_entropy (no entropy)": problem.linear_cross_entropy,
        "Liger GRPO (no entropy)": problem.liger,
    }
    for name, forward in peers.items():
        try:
            if forward:
                bench.require_close(name, problem.by_autograd(forward)(), expected)
                contenders[name] = problem.by_autograd(forward)
        except Exception as error:  # a peer that this machine cannot run must not cost the other figures
            notes.append(f"left out {name}: {type(error).__name__}: {str(error).splitlines()[0][:100]}")
    del expected
    shape = f"hidden {hidden}, vocabulary {vocab:,}, {bench.dtype}"
    table = Table(f"head: {tokens:,} tokens, {shape}", bench.measure(contenders), notes)
    if bench.on_gpu and not bench.small:
        milliseconds = 1e3 * table.rows["fused head"].median_seconds
        table.goals.append(Goal("fused head", milliseconds, GOAL_MILLISECONDS, " ms", more_is_better=False))
    yield table

    contenders.clear()
    tenfold = Problem(10 * tokens, hidden, vocab, bench)
    rows = bench.measure({f"{tokens:,} tokens": problem.fused, f"{10 * tokens:,} tokens": tenfold.fused})
    returned = [each.hidden.nbytes / 2**20 for each in (problem, tenfold)]
    note = "the peaks include the returned gradient of the hidden states: {:.0f} and {:.0f} MiB".format(*returned)
    yield Table(f"fused head at ten times the tokens: {shape}", rows, [note])
