"""What a trace charges for a kernel. It must see all work, or moving work into a kernel would look like a gain."""

import ctypes
import json

import pytest

from tests.helpers.support import in_own_process

pytestmark = [pytest.mark.slow, pytest.mark.cuda_path]
ROWS, WIDTH = 8192, 1024
TENSOR = ROWS * WIDTH * 2  # bytes


def print_charges():
    from tests.null_cuda import library

    cards = library.install(count=1, largest_copy=2**16)
    import torch
    from megatron.core.fusions.fused_swiglu_triton import swiglu_fwd

    from megatron_rl.kernels import attention, norm
    from tests.null_cuda.roofline import Roofline

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda")

    with Roofline(2**10, cards).everywhere() as mode:
        x, branch, weight = empty(ROWS, WIDTH), empty(ROWS, WIDTH), norm.Norm(empty(WIDTH), 1e-6, False)
        heads, log_sums = x.view(ROWS, 8, -1), empty(8, ROWS, dtype=torch.float32)
        rows, compiled = empty(ROWS, dtype=torch.long), torch.compile(lambda a, b: (a + b).sin())
        cases = {
            "norm": lambda: norm.add_and_norm(x, None, weight),
            "norm with a branch": lambda: norm.add_and_norm(x, branch, weight),
            "tiny norm": lambda: norm.add_and_norm(x[:1], None, weight),
            "in place": lambda: attention.merge(heads, log_sums, branch.view_as(heads), log_sums, rows),
            "with an unused argument": lambda: swiglu_fwd(x),
            "compiled": lambda: compiled(x, branch),
            "past torch and Triton": lambda: ctypes.CDLL(None).cuLaunchKernel(None, 1, 1, 1),
        }
        charges = {}
        for name, case in cases.items():
            mode.reset()
            case()
            charges[name] = (
                mode.seconds.total() * mode.card.bytes_a_second,
                mode.launches.total(),
                mode.unseen_launches,
            )
    print(json.dumps(charges))


@pytest.fixture(scope="module")
def charges():
    """For each case: its modelled time in bytes of memory traffic, its launches, and those that went unseen."""
    return json.loads(in_own_process(print_charges).splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("norm", 2 * TENSOR + 2 * WIDTH),
        ("norm with a branch", 4 * TENSOR + 2 * WIDTH),
        ("in place", 3 * TENSOR + 3 * 8 * ROWS * 4 + 8 * ROWS),
        ("with an unused argument", 1.5 * TENSOR),
        ("tiny norm", 3e-6 * 3e12),  # a launch
    ],
)
def test_a_triton_kernel_costs_all_that_it_reads_and_writes_or_its_launch(name, moved, charges):
    assert charges[name] == [pytest.approx(moved, rel=1e-9), 1, 0]


def test_a_compiled_function_costs_no_less_than_one_perfect_kernel(charges):
    moved, launches, unseen = charges["compiled"]
    assert moved >= 3 * TENSOR and launches >= 1 and unseen == 0


def test_any_other_launch_is_noticed(charges):
    assert charges["past torch and Triton"] == [0, 0, 1]
