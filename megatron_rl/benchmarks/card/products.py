"""The experts' grouped products, and products in FP8."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatron_rl.benchmarks.card.step import Setup
from megatron_rl.benchmarks.harness import Bench, Contest
from megatron_rl.benchmarks.tables import Goal, Table
from megatron_rl.kernels.products import grouped_linear

GOAL_TFLOPS = 550
# Rows, experts, inputs and outputs. A rank of the 30B recipe runs the first two, and the goal is for the first.
GROUPED_SHAPES = ((131072, 32, 2048, 1536), (131072, 32, 768, 2048), (16384, 32, 2048, 1536))
SMALL_GROUPED_SHAPES = ((256, 4, 64, 32),)
SCALED_SHAPE = (8192, 4096, 12288)  # the 8B recipe's widest product
SMALL_SCALED_SHAPE = (64, 128, 32)
GROUPED = "grouped product"
CALLS = 20


def grouped(setup: Setup) -> Iterator[Table]:
    bench = setup.bench()
    shapes = SMALL_GROUPED_SHAPES if setup.small else GROUPED_SHAPES
    for shape in shapes:
        table = _grouped_table(bench, *shape)
        if shape == shapes[0]:
            rate = table.columns["TFLOP/s"][GROUPED]
            table.goals.append(Goal(GROUPED, rate, GOAL_TFLOPS, " TFLOP/s", more_is_better=True))
        yield table


def _grouped_table(bench: Bench, rows: int, experts: int, inputs: int, outputs: int) -> Table:
    random = partial(torch.randn, device=bench.world.device, dtype=torch.bfloat16)
    x = random(rows, inputs).requires_grad_()
    weights = random(experts, outputs, inputs).requires_grad_()
    one_weight = random(outputs, inputs).requires_grad_()
    grad = random(rows, outputs)
    rng = np.random.default_rng(0)
    loads = rng.multinomial(rows, rng.dirichlet(np.full(experts, 4.0)))
    ends = torch.tensor(loads.cumsum(), dtype=torch.int32, device=x.device)

    def with_gradients(out: Tensor, weight: Tensor) -> list[Tensor]:
        return [out.detach(), *torch.autograd.grad(out, (x, weight), grad)]

    def one_by_one() -> list[Tensor]:
        products = [run @ weight.T for run, weight in zip(x.split(loads.tolist()), weights)]
        return with_gradients(torch.cat(products), weights)

    contenders = {
        "one dense product of the same size": lambda: with_gradients(x @ one_weight.T, one_weight),
        "a product for each expert": one_by_one,
        GROUPED: lambda: with_gradients(grouped_linear(x, weights, ends), weights),
    }
    _, expected, results = (run() for run in contenders.values())
    bench.require_close(GROUPED, results, expected)
    title = f"experts, forward and backward: {rows:,} rows through {experts} of {inputs:,} × {outputs:,}"
    table = Table(title, bench.measure(contenders, CALLS), [f"an expert has {loads.min():,} to {loads.max():,} rows"])
    table.columns["TFLOP/s"] = table.rates(3 * 2 * rows * inputs * outputs / 1e12)
    return table


def scaled(setup: Setup) -> Iterator[Table]:
    bench = setup.bench()
    rows, inputs, outputs = SMALL_SCALED_SHAPE if setup.small else SCALED_SHAPE
    x, weight = (torch.randn(count, inputs, device=bench.world.device).bfloat16() for count in (rows, outputs))

    def product(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> list[Tensor]:
        return [torch._scaled_mm(left[0], right[0].T, left[1], right[1].T, out_dtype=torch.bfloat16)]

    contest = Contest(bench, expected=[x @ weight.T])
    contest.enter("bfloat16", lambda: [x @ weight.T])
    for unit, dims in {"tensor": (0, 1), "row": (1,)}.items():
        contest.enter(f"FP8, a scale for each {unit}", partial(product, _in_fp8(x, dims), _in_fp8(weight, dims)))
    ready_weight = _in_fp8(weight, (0, 1))
    contest.enter("FP8, with an unfused cast of the input", lambda: product(_in_fp8(x, (0, 1)), ready_weight))
    title = f"one product: {rows:,} rows through {inputs:,} × {outputs:,}"
    table = Table(title, bench.measure(contest.contenders, CALLS), contest.notes)
    table.columns["TFLOP/s"] = table.rates(2 * rows * inputs * outputs / 1e12)
    yield table


def _in_fp8(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The values and their scales."""
    scale = x.abs().amax(dims, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    return (x / scale).to(torch.float8_e4m3fn), scale
