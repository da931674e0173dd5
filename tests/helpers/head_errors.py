"""Compares the fused head with autograd."""

import torch

from megatron_rl.data.columns.ragged import ABSENT_LOGPROB, Ragged
from megatron_rl.data.head_scores import Scores
from megatron_rl.kernels.head import HeadSettings, fused_head
from megatron_rl.kernels.token_sets import TokenSets


def head_errors(
    vocab, shard_rows, entropy_grad, kernels=None, dtype=torch.float64, group=None, device="cpu", **options
):
    """Relative errors against float64 autograd, with peaked logits near −20 and targets at shard edges."""
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(11, 16, generator=generator), torch.randn(size * shard_rows, 16, generator=generator)
    hidden[:, 0], weight[:vocab, 0], weight[vocab:] = 4, -5, 0
    hidden, weight, pull = hidden.to(dtype), weight.to(dtype), torch.randn(11, generator=generator)
    targets = torch.tensor([0, vocab - 1, shard_rows - 1, shard_rows, 5, 6, 7, 8, 9, 9, 9]).clamp(max=vocab - 1)

    def loss(rows, logprobs, entropy):
        return (pull.to(logprobs.device)[rows] * logprobs + (0.3 * entropy**2 if entropy_grad else 0)).sum()

    exact = [x.to(torch.float64, copy=True).requires_grad_() for x in (hidden, weight)]
    distribution = torch.distributions.Categorical(logits=exact[0] @ exact[1][:vocab].T / 0.7)
    expected = [distribution.log_prob(targets), distribution.entropy()]
    expected += torch.autograd.grad(loss(slice(None), *expected), exact)

    own = slice(rank * shard_rows, (rank + 1) * shard_rows)
    grad = torch.ones(size * shard_rows, 16, dtype=torch.promote_types(dtype, torch.float32), device=device)
    settings = HeadSettings(vocab, 0.7, group, chunk_rows=4, row_kernels=kernels, **options)
    inputs = (x.to(device) for x in (hidden, weight[own], targets))
    out = fused_head(
        *inputs, settings, lambda rows, scores: loss(rows, *scores[:2]), grad[own], entropy_grad=entropy_grad
    )
    got = [out.logprobs, out.entropy, out.hidden_grad, grad - 1]
    for part in got[2:] if group else ():
        torch.distributed.all_reduce(part, group=group)
    return max(float(((a.cpu() - b).norm() / b.norm()).detach()) for a, b in zip(got, expected))


def set_errors(vocab, shard_rows, entropy_grad, kernels=None, dtype=torch.float64, group=None, device="cpu", **options):
    """The same with kept sets of every size, and scored ids that repeat, are absent, or lie outside the kept set."""
    rank, size = (group.rank(), group.size()) if group else (0, 1)
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(11, 16, generator=generator).to(dtype)
    weight = (0.5 * torch.randn(size * shard_rows, 16, generator=generator)).to(dtype)
    pull = torch.randn(11, 1 + 3 + 40, generator=generator)
    order = torch.stack([torch.randperm(vocab, generator=generator) for _ in hidden])
    sizes = torch.tensor([0, 1, 2, 31, 32, 33, 0, vocab, 70, 5, 0])
    is_kept = torch.arange(vocab) < sizes[:, None]
    renormalised = order[:, :3].where(is_kept[:, :3] | (sizes == 0)[:, None], -1)
    whole = torch.cat([order[:, :37], order[:, 1:3], torch.full((11, 1), -1)], 1)
    ids = torch.cat([order[:, :1], renormalised, whole], 1)

    def loss(rows, scores):
        values = torch.cat([scores.logprobs[:, None], scores.further], 1)
        total = (pull.to(values.device)[rows] * values).sum()
        return total + 0.3 * (scores.entropy**2).sum() if entropy_grad else total

    exact = [x.to(torch.float64, copy=True).requires_grad_() for x in (hidden, weight)]
    logprobs = (exact[0] @ exact[1][:vocab].T / 0.7).log_softmax(1)
    stays = torch.zeros_like(is_kept).scatter(1, order, is_kept | (sizes == 0)[:, None])
    truncated = logprobs.where(stays, -torch.inf).log_softmax(1)
    values = torch.cat([truncated.gather(1, ids[:, :4].clamp(min=0)), logprobs.gather(1, ids[:, 4:].clamp(min=0))], 1)
    values = values.where(ids >= 0, ABSENT_LOGPROB)
    scores = Scores(values[:, 0], -(logprobs.exp() * logprobs).sum(1), values[:, 1:])
    expected = [*scores[:2], scores.further.clamp(min=-50), *torch.autograd.grad(loss(slice(None), scores), exact)]

    here = slice(rank * shard_rows, (rank + 1) * shard_rows)
    grad = torch.zeros(weight.shape, dtype=torch.promote_types(dtype, torch.float32), device=device)
    settings = HeadSettings(vocab, 0.7, group, chunk_rows=4, row_kernels=kernels, **options)
    targets, kept = ids[:, 0].to(device), Ragged(order[is_kept].int().numpy(), sizes.int().numpy())
    sets = TokenSets(targets, [renormalised.to(device), whole.to(device)], 3, kept.values, kept.bounds)
    inputs = (hidden.to(device), weight[here].to(device), targets)
    out = fused_head(*inputs, settings, loss, grad[here], entropy_grad=entropy_grad, sets=sets)
    assert out.logprobs[1] == 0, "a token that was kept alone is certain"
    got = [out.logprobs, out.entropy, out.further.clamp(min=-50), out.hidden_grad, grad]
    for part in got[3:] if group else ():
        torch.distributed.all_reduce(part, group=group)
    return max(float(((a.cpu() - b).norm() / b.norm()).detach()) for a, b in zip(got, expected))
