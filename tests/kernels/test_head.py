import re
import subprocess

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.kernels.head import HeadSettings, fused_head
from tests.helpers.head_errors import head_errors
from tests.helpers.ranks import world
from tests.helpers.support import in_own_process


@pytest.mark.parametrize("entropy_grad", [False, True])
def test_matches_autograd(entropy_grad):
    assert head_errors(257, 320, entropy_grad) < 1e-12
    assert head_errors(257, 320, entropy_grad, dtype=torch.bfloat16) < 1e-2


def sharded_errors():
    return [head_errors(vocab, 192, grad, group=world().control) for vocab in (257, 100) for grad in (False, True)]


def test_sharded_vocabulary_with_a_shard_of_padding_only(ranks):
    assert max(max(errors) for errors in ranks(2).run(sharded_errors)) < 1e-12


def test_three_products_a_chunk_and_never_all_logits():
    products, sizes = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            products.extend([function] * ("mm" in str(function)))
            sizes.extend([result.numel()] if torch.is_tensor(result) else [])
            return result

    hidden, weight = torch.randn(64, 4), torch.randn(1000, 4)
    with Watch():
        settings = HeadSettings(1000, chunk_rows=16)
        fused_head(hidden, weight, torch.arange(64), settings, lambda _, p, h: p.sum(), torch.zeros_like(weight))
    assert len(products) == 3 * 4
    assert max(sizes) <= 16 * 1024


def interpret_kernels():
    from megatron_rl.kernels import rows_triton
    from megatron_rl.kernels.checks.layers import check_head

    for dtype in (torch.float32, torch.bfloat16):
        check_head(torch.device("cpu"), dtype, 4191, float32_logits=True)
    print(max(head_errors(5000, 5056, grad, rows_triton, torch.float32) for grad in (False, True)))


def test_triton_kernels_in_the_interpreter():
    assert float(in_own_process(interpret_kernels, TRITON_INTERPRET="1")) < 2e-5


def compile_kernels():
    import tempfile

    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_rl.kernels import rows_triton as kernels

    variants = [(kernels.statistics_kernel, f"*{z} *i64 *fp32") for z in ("bf16", "fp32")]
    variants += [(kernels.gradient_kernel, f"{z} *i64 *fp32") for z in ("*bf16 *bf16", "*fp32 *bf16", "*fp32 *fp32")]
    for kernel, pointers in variants:
        signature = dict(zip(kernel.arg_names, [*pointers.split(), "i32", "i32", "i32", "constexpr"], strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in ("rows", "BLOCK")}
        source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": kernels.BLOCK}, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernels.WARPS})
        assert ".v4." in compiled.asm["ptx"], "loads are not vectorised"
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            print(subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True))


def test_triton_kernels_compile_for_sm_90_without_spills():
    usage = in_own_process(compile_kernels)
    assert re.findall(r"STACK:(\d+)", usage) == re.findall(r"LOCAL:(\d+)", usage) == ["0"] * 5
