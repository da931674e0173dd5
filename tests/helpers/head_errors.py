"""Compares the fused head with autograd."""

import torch

from megatron_rl.kernels.head import HeadSettings, fused_head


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
    out = fused_head(*inputs, settings, loss, grad[own], entropy_grad=entropy_grad)
    got = [out.logprobs, out.entropy, out.hidden_grad, grad - 1]
    for part in got[2:] if group else ():
        torch.distributed.all_reduce(part, group=group)
    return max(float(((a.cpu() - b).norm() / b.norm()).detach()) for a, b in zip(got, expected))
