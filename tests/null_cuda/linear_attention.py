"""Gives the trainer flash-linear-attention's two functions, once it asks for them."""

import functools
import inspect
import sys
from itertools import pairwise

import torch
import torch.nn.functional as F

from megatron_rl.kernels.layers import delta_rule
from tests.null_cuda import library

FLA_CORE = "fla-core==0.6.2"
_import_kernels = delta_rule.fused_kernels


def install(real_kernels: bool) -> None:
    """The real kernels compile and allocate, and compute nothing. Their twins do the reverse."""
    delta_rule.fused_kernels = functools.cache(_real if real_kernels else _twins)


def _real():
    import triton

    # Nothing here takes any time, so a kernel's first configuration is as good as any other.
    triton.runtime.Autotuner.prune_configs = lambda tuner, keywords: tuner.configs[:1]
    triton.runtime.Autotuner._bench = lambda *arguments, **keywords: [1.0, 1.0, 1.0]
    sys.path.append(str(library.unpacked_wheel(FLA_CORE)))
    return _import_kernels()


def _twins():
    return delta_rule.FusedKernels(*map(_checked_against, _real(), (convolution, gated_delta_rule)))


def _checked_against(real, twin):
    """The real functions take any keyword and ignore those that they do not know, so only named ones pass here."""
    signature = inspect.signature(real)

    def call(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        assert "kwargs" not in given, f"{real.__name__} would ignore {list(given['kwargs'])}"
        on_device, on_host = given.pop("cu_seqlens"), given.pop("cu_seqlens_cpu")
        assert on_device.is_cuda and on_device.dtype == on_host.dtype == torch.long and on_device.cpu().equal(on_host)
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        first = next(iter(tensors.values()))
        assert all(x.is_cuda for x in tensors.values()) and first.shape[:2] == (1, on_host[-1])
        assert first.dtype == torch.bfloat16
        given |= {name: x.cpu().float() for name, x in tensors.items()}
        return twin(**given, sequences=list(pairwise(on_host.tolist()))).to(first), None

    return call


def convolution(x, weight, activation, sequences):
    assert activation == "silu" and weight.shape[0] == x.shape[2] and weight.dim() == 2
    padded = (F.pad(x[:, start:end].mT, (weight.shape[1] - 1, 0)) for start, end in sequences)
    return F.silu(torch.cat([F.conv1d(part, weight[:, None], groups=len(weight)) for part in padded], 2).mT)


def gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, sequences):
    """With the library's own reference for one sequence."""
    from fla.ops.gated_delta_rule.naive import naive_chunk_gated_delta_rule

    assert use_qk_l2norm_in_kernel and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
    q, k = (F.normalize(x, dim=-1, eps=1e-3).repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    parts = ({name: x[:, start:end] for name, x in inputs.items()} for start, end in sequences)
    return torch.cat([naive_chunk_gated_delta_rule(**part, chunk_size=16)[0] for part in parts], 1)
