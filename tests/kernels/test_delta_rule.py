"""The chunked delta rule against the recurrence as it is defined, and the start-up check."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron_rl import InputError
from megatron_rl.kernels.checks.comparison import Disagreement
from megatron_rl.kernels.checks.layers import check_delta_net
from megatron_rl.kernels.layers import delta_rule
from megatron_rl.kernels.layers.delta_rule import Bounds
from megatron_rl.models.attention_kinds import DeltaNet
from tests.helpers.ranks import world

KIND = DeltaNet(key_heads=2, value_heads=4, key_size=16, value_size=8, window=4)


def token_by_token(query, key, value, log_decay, strength):
    query, key = (F.normalize(x, dim=-1).repeat_interleave(2, 1) for x in (query, key))
    state, outputs = torch.zeros(4, 16, 8, dtype=torch.float64), []
    for q, k, v, g, beta in zip(query, key, value, log_decay, strength):
        state = state * g.exp()[:, None, None]
        state = state + k[..., None] * (beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state)))[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / 16**0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize("decay", [0.01, 1.0, 30.0])  # the last would overflow if a chunk's decays were divided
def test_chunks_give_the_recurrence_and_its_gradients(decay):
    torch.manual_seed(0)
    lengths = [130, 1, 64, 5]
    inputs = [torch.randn(200, 2, 16), torch.randn(200, 2, 16), torch.randn(200, 4, 8)]
    inputs = [x.requires_grad_() for x in (*inputs, -decay * torch.rand(200, 4), torch.rand(200, 4))]
    ours = delta_rule.delta_rule(*inputs, Bounds(lengths, torch.device("cpu")))
    exact = torch.cat([token_by_token(*parts) for parts in zip(*(x.double().split(lengths) for x in inputs))])
    upstream = torch.randn_like(ours)
    for got, wanted in zip(*([out, *torch.autograd.grad(out, inputs, upstream.to(out))] for out in (ours, exact))):
        assert (got - wanted).norm() < 1e-4 * wanted.norm()


def test_a_missing_library_is_named():
    with mock.patch.dict(sys.modules, fla=None), pytest.raises(InputError, match="pip install 'fla-core"):
        delta_rule.fused_kernels()


def check_with_and_without_a_fault():
    check_delta_net(world().device, torch.bfloat16, KIND, key_heads=2)
    sound = delta_rule.fused_kernels()

    def without_bounds(*arguments, cu_seqlens, cu_seqlens_cpu, **keywords):
        ends = {"cu_seqlens": cu_seqlens[:: len(cu_seqlens) - 1], "cu_seqlens_cpu": cu_seqlens_cpu[[0, -1]]}
        return sound.delta_rule(*arguments, **{name: x.contiguous() for name, x in ends.items()}, **keywords)

    faulty = mock.patch.object(delta_rule, "fused_kernels", lambda: sound._replace(delta_rule=without_bounds))
    with faulty, pytest.raises(Disagreement):
        check_delta_net(world().device, torch.bfloat16, KIND, key_heads=2)


@pytest.mark.slow
@pytest.mark.cuda_path
def test_the_start_up_check_notices_a_state_that_leaks_between_sequences(cuda_ranks):
    assert cuda_ranks(1).run(check_with_and_without_a_fault) == [None]
