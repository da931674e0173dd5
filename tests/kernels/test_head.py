import math
import re
import subprocess

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.kernels.checks.layers import overlapping_sets
from megatron_rl.kernels.head import HeadSettings, fused_head
from megatron_rl.kernels.token_sets import TokenSets
from tests.helpers.head_errors import head_errors, set_errors
from tests.helpers.ranks import world
from tests.helpers.support import in_own_process


@pytest.mark.parametrize("entropy_grad", [False, True])
@pytest.mark.parametrize("errors", [head_errors, set_errors])
def test_matches_autograd(errors, entropy_grad):
    assert errors(257, 320, entropy_grad) < 1e-12
    assert errors(257, 320, entropy_grad, dtype=torch.bfloat16) < 1e-2


def sharded_errors():
    cases = [(vocab, 192, grad) for vocab in (257, 100) for grad in (False, True)]
    return [errors(*case, group=world().control) for case in cases for errors in (head_errors, set_errors)]


def collectives_with_sets():
    hidden, weight, targets = torch.randn(64, 4), torch.randn(500, 4), torch.arange(64)
    settings = HeadSettings(1000, group=world().control, chunk_rows=16)
    sets = overlapping_sets(targets, 1000, hidden.device)
    with Watch() as watch:
        fused_head(hidden, weight, targets, settings, lambda _, scores: scores.further.sum(), sets=sets)
    return [name for name in watch.names if "c10d" in name]


def test_sets_join_the_one_collective_of_a_chunk(ranks):
    assert list(map(len, ranks(2).run(collectives_with_sets))) == [4, 4]


def test_sharded_vocabulary_with_a_shard_of_padding_only(ranks):
    assert max(max(errors) for errors in ranks(2).run(sharded_errors)) < 1e-12


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.sizes = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(str(function))
        if torch.is_tensor(result) and not any(output.alias_info for output in function._schema.returns):
            self.sizes.append(result.numel())
        return result


def watched(vocab, with_sets):
    hidden, weight, targets = torch.randn(64, 4), torch.randn(vocab, 4), torch.arange(64)
    sets = overlapping_sets(targets, vocab, hidden.device) if with_sets else None
    inputs = (hidden, weight, targets, HeadSettings(vocab, chunk_rows=16))
    weight_grad = torch.zeros_like(weight)
    with Watch() as watch:
        fused_head(*inputs, lambda _, scores: sum(x.sum() for x in scores if x is not None), weight_grad, sets=sets)
    return watch


@pytest.mark.parametrize("with_sets", [False, True])
def test_three_products_a_chunk_and_never_all_logits(with_sets):
    watch = watched(1000, with_sets)
    assert sum("mm" in name for name in watch.names) == 3 * 4
    assert max(watch.sizes) <= 16 * 1024


def test_what_sets_allocate_does_not_grow_with_the_vocabulary():
    small, large = (sum(watched(vocab, True).sizes) - sum(watched(vocab, False).sizes) for vocab in (1000, 50_000))
    assert 0 < small == large


def interpret_kernels():
    from megatron_rl.kernels import rows_triton
    from megatron_rl.kernels.checks.layers import check_head

    for dtype in (torch.float32, torch.bfloat16):
        check_head(torch.device("cpu"), dtype, 4191, float32_logits=True)
    cases = [(5000, 5056, grad, rows_triton, torch.float32) for grad in (False, True)]
    print(max(errors(*case) for case in cases for errors in (head_errors, set_errors)))
    assert error_of_a_likely_tokens_gradient(rows_triton) < 0.01


def error_of_a_likely_tokens_gradient(kernels):
    """It is 1 − p, so a sum of terms that were each rounded to bfloat16 would be off by more than its size."""
    weight, target = torch.eye(16, dtype=torch.bfloat16), torch.tensor([3])
    sets = TokenSets(target, [torch.tensor([[3, 4]])], 0, np.empty(0, np.int32), np.zeros(2, np.int64))
    settings = HeadSettings(16, row_kernels=kernels)
    out = fused_head(
        10 * weight[target], weight, target, settings, lambda _, s: 0.3 * s.logprobs[0] + s.further[0, 0], sets=sets
    )
    return abs(out.hidden_grad[0, 3].item() / (1.3 * 15 / (15 + math.exp(10))) - 1)


def test_triton_kernels_in_the_interpreter():
    assert float(in_own_process(interpret_kernels, TRITON_INTERPRET="1")) < 2e-5


def compile_kernels():
    import tempfile

    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_rl.kernels import rows_triton as kernels
    from megatron_rl.kernels import sets_triton

    def print_usage(compiled):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            print(subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True))

    variants = [(kernels.statistics_kernel, f"*{z} *i64 *fp32") for z in ("bf16", "fp32")]
    variants += [(kernels.gradient_kernel, f"{z} *i64 *fp32") for z in ("*bf16 *bf16", "*fp32 *bf16", "*fp32 *fp32")]
    for kernel, pointers in variants:
        signature = dict(zip(kernel.arg_names, [*pointers.split(), "i32", "i32", "i32", "constexpr"], strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in ("rows", "BLOCK")}
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": kernels.BLOCK}, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernels.WARPS})
        assert ".v4." in compiled.asm["ptx"], "loads are not vectorised"
        print_usage(compiled)
    for kernel, floats in ((sets_triton.gather_kernel, 2), (sets_triton.gradient_kernel, 6)):
        types = ["*bf16", "*i32", "*i32", "*i64", *["*fp32"] * floats, *["i32"] * 4, "constexpr"]
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, {"TILE": sets_triton.TILE})
        print_usage(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": sets_triton.WARPS}))


def test_triton_kernels_compile_for_sm_90_without_spills():
    usage = in_own_process(compile_kernels)
    assert re.findall(r"STACK:(\d+)", usage) == re.findall(r"LOCAL:(\d+)", usage) == ["0"] * 7
