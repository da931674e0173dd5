"""What a trace charges for a kernel. It must see all work, or moving work into a kernel would look like a gain."""

import ctypes
import json

import pytest

from megatron_rl.planning import hardware
from tests.helpers.support import in_own_process

pytestmark = [pytest.mark.slow, pytest.mark.cuda_path]
ROWS, WIDTH = 8192, 1024
TENSOR = ROWS * WIDTH * 2  # bytes
MASK = ROWS * WIDTH
CARD = hardware.CARDS["H100"]
LAUNCH = hardware.LAUNCH_SECONDS * CARD.bytes_a_second
ENDS = [0, 4096, 4096, 4097, ROWS]  # of four sequences


def print_charges():
    from tests.null_cuda import library

    cards = library.install(count=1, largest_copy=2**16)
    import torch
    from megatron.core.fusions.fused_swiglu_triton import swiglu_fwd

    from megatron_rl.kernels.attention import merge_triton
    from megatron_rl.kernels.layers import norm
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
            "in place": lambda: merge_triton.merge(heads, log_sums, branch.view_as(heads), log_sums, rows),
            "with an unused argument": lambda: swiglu_fwd(x),
            "compiled": lambda: compiled(x, branch),
            "past torch and Triton": lambda: ctypes.CDLL(None).cuLaunchKernel(None, 1, 1, 1),
        }
        cases |= head_cases(empty) | product_cases(empty) | waiting_cases(x) | copying_cases(x)
        charges = {}
        for name, case in cases.items():
            mode.reset()
            try:
                case()
            except AssertionError as error:
                charges[name] = str(error)
                continue
            charges[name] = (
                mode.seconds.total() * mode.card.bytes_a_second,
                mode.launches.total(),
                mode.unseen_launches,
                cards.waits,
            )
    print(json.dumps(charges))


def head_cases(empty):
    """At the size of Qwen3-8B's head."""
    import numpy as np
    import torch

    from megatron_rl.data.columns.ragged import Ragged
    from megatron_rl.kernels.head import HeadSettings, fused_head
    from megatron_rl.kernels.token_sets import TokenSets

    hidden, weight, targets = empty(ROWS, 4096), empty(151936, 4096), empty(ROWS, dtype=torch.long)
    grad = empty(*weight.shape, dtype=torch.float32)

    def loss(_, scores):
        return scores.logprobs.sum() + (0 if scores.further is None else scores.further.sum())

    def head(scored, kept):
        rows = Ragged.of_matrix(np.zeros((ROWS, kept), np.int32))
        further = [empty(ROWS, scored, dtype=torch.int32)]
        sets = TokenSets(targets, further, 0, rows.values, rows.bounds) if scored or kept else None
        fused_head(hidden, weight, targets, HeadSettings(len(weight)), loss, grad, sets=sets)

    return {"head": lambda: head(0, 0), "head that scores": lambda: head(32, 0), "head that keeps": lambda: head(0, 32)}


def product_cases(empty):
    import torch

    from tests.null_cuda.triton_twins import TRITON_TWINS
    from tests.planning import products_triton as kernels

    for kernel in (kernels.square_kernel, kernels.causal_kernel, kernels.sequences_kernel, kernels.unending_kernel):
        TRITON_TWINS[f"{kernels.__name__}.{kernel.__name__}"] = lambda **_: None
    tile, ends = empty(kernels.TILE.value, kernels.TILE.value), torch.tensor(ENDS, device="cuda")
    tiles = ROWS // len(tile)
    return {
        "square": lambda: kernels.square_kernel[tiles, tiles](tile, ROWS),
        "causal": lambda: kernels.causal_kernel[tiles, 2, 8](tile),
        "sequences": lambda: kernels.sequences_kernel[len(ENDS) - 1, 1024](tile, ends),
        "unending": lambda: kernels.unending_kernel[(1,)](tile),
    }


def waiting_cases(x):
    import torch

    from tests.null_cuda.host_memory import host

    mask, numbers = x.new_empty(x.shape, dtype=torch.bool), x.new_empty(x.shape, dtype=torch.int16)
    with torch.utils._python_dispatch._disable_current_modes():
        host(mask).zero_()[: ROWS // 2] = True
        host(numbers).zero_()
    counts, half = torch.full((4,), 2, device="cuda"), x[: ROWS // 2].flatten()
    return {
        "nonzero": lambda: mask.nonzero(),
        "x[mask]": lambda: x[mask],
        "x[mask] = tensor": lambda: x.__setitem__(mask, half),
        "x[mask] = number": lambda: x.__setitem__(mask, 0),
        "unique": lambda: numbers.unique(),
        "equal": lambda: numbers.equal(numbers),
        "repeats": lambda: torch.repeat_interleave(counts),
        "repeats of a given size": lambda: torch.repeat_interleave(counts, output_size=8),
    }


def copying_cases(x):
    import torch

    pinned, other = torch.empty(x.shape, dtype=x.dtype, pin_memory=True), torch.empty_like(x)
    values = pinned.view(torch.int16).numpy()
    return {
        "cuda()": lambda: pinned.cuda(),
        "cpu()": lambda: x.cpu(),
        "copy_ to the card": lambda: x.copy_(pinned, non_blocking=True),
        "copy_ to the host": lambda: pinned.copy_(x, non_blocking=True),
        "torch.tensor": lambda: torch.tensor(values, device="cuda"),
        "strided": lambda: pinned.view(WIDTH, ROWS).copy_(x.T, non_blocking=True),
        "within the card": lambda: other.copy_(x),
    }


@pytest.fixture(scope="module")
def charges():
    """For each case: its modelled time in bytes of memory traffic, its launches, those unseen, and its waits."""
    return json.loads(in_own_process(print_charges).splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("norm", 2 * TENSOR + 2 * WIDTH),
        ("norm with a branch", 4 * TENSOR + 2 * WIDTH),
        ("in place", 3 * TENSOR + 3 * 8 * ROWS * 4 + 8 * ROWS),
        ("with an unused argument", 1.5 * TENSOR),
        ("tiny norm", LAUNCH),
    ],
)
def test_a_triton_kernel_costs_all_that_it_reads_and_writes_or_its_launch(name, moved, charges):
    assert charges[name] == [pytest.approx(moved, rel=1e-9), 1, 0, 0]


def test_a_compiled_function_costs_no_less_than_one_perfect_kernel(charges):
    moved, launches, unseen, _ = charges["compiled"]
    assert moved >= 3 * TENSOR and launches >= 1 and unseen == 0


def test_any_other_launch_is_noticed(charges):
    assert charges["past torch and Triton"] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("square", 128**3),
        ("causal", 8 * (1 + 2) * sum(range(1, 128 + 1))),
        ("sequences", 1024 * (64 + 0 + 1 + 64)),
    ],
)
def test_a_triton_product_costs_its_flops_in_every_program_and_turn(name, products, charges):
    seconds = products * 2 * 64**3 / CARD.product_flops
    assert charges[name] == [pytest.approx(seconds * CARD.bytes_a_second, rel=1e-9), 1, 0, 0]


def test_a_product_that_repeats_an_unknown_number_of_times_stops_the_trace(charges):
    assert charges["unending"] == "cannot tell how often unending_kernel repeats a product"


@pytest.mark.parametrize(
    ("name", "moved", "waits"),
    [
        ("nonzero", MASK + MASK // 2 * 2 * 8, 1),
        ("x[mask]", MASK + TENSOR, 1),
        ("x[mask] = tensor", MASK + TENSOR // 2 + 2 * TENSOR, 1),
        ("x[mask] = number", MASK + 2 * TENSOR, 0),
        ("unique", TENSOR + 2, 1),
        ("equal", 2 * TENSOR, 1),
        ("repeats", LAUNCH, 1),
        ("repeats of a given size", LAUNCH, 0),
    ],
)
def test_an_operator_that_reads_values_first_costs_its_bytes_and_a_wait(name, moved, waits, charges):
    assert charges[name] == [pytest.approx(moved, rel=1e-9), 1, 0, waits]


@pytest.mark.parametrize(
    ("name", "across", "within", "waits"),
    [
        ("cuda()", TENSOR, 0, 1),
        ("cpu()", TENSOR, 0, 1),
        ("copy_ to the card", TENSOR, 0, 0),
        ("copy_ to the host", TENSOR, 0, 0),
        ("torch.tensor", TENSOR, 0, 1),
        ("strided", TENSOR, 2 * TENSOR, 0),  # a kernel makes it contiguous first
        ("within the card", 0, 2 * TENSOR, 0),
    ],
)
def test_a_copy_to_or_from_the_host_goes_at_the_speed_of_pcie(name, across, within, waits, charges):
    moved = across * CARD.bytes_a_second / hardware.PCIE_BYTES_A_SECOND + within
    assert charges[name][0] == pytest.approx(moved, rel=1e-9)
    assert charges[name][3] == waits


@pytest.mark.parametrize("name", ["head that scores", "head that keeps"])
def test_32_further_tokens_add_under_a_tenth_to_the_heads_modelled_time_and_no_wait(name, charges):
    assert 1 < charges[name][0] / charges["head"][0] < 1.1 and charges[name][3] == 0
