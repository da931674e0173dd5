"""The fused head beside three bare matrix products and its peers."""

from collections.abc import Iterator

import torch

from megatron_rl.benchmarks.contest import Contest
from megatron_rl.benchmarks.harness import Bench
from megatron_rl.benchmarks.head.peers import PEERS
from megatron_rl.benchmarks.head.problem import Problem
from megatron_rl.benchmarks.tables import Goal, Table
from megatron_rl.config.schema import ModelConfig
from megatron_rl.policy.backend import prepare_backend
from megatron_rl.runtime.errors import InputError

# Tokens, hidden size and vocabulary.
GPU_SHAPE = (8192, 4096, 151936)
CPU_SHAPE = (2048, 576, 49152)
SMALL_SHAPE = (256, 128, 512)
GOAL_MILLISECONDS = 48


def run(bench: Bench) -> Iterator[Table]:
    if unknown := set(bench.peers) - set(PEERS):
        raise InputError(f"--peer {', '.join(unknown)}: choose from {', '.join(PEERS)}")
    prepare_backend(ModelConfig(path="none"), bench.world.device)
    tokens, hidden, vocab = SMALL_SHAPE if bench.small else GPU_SHAPE if bench.on_gpu else CPU_SHAPE
    placement = (bench.world.device, getattr(torch, bench.dtype))
    problem = Problem(tokens, hidden, vocab, *placement)
    shape = f"hidden {hidden}, vocabulary {vocab:,}, {bench.dtype}"
    yield _beside_the_peers(bench, problem, f"head: {tokens:,} tokens, {shape}")
    if bench.peers:
        return

    tenfold = Problem(10 * tokens, hidden, vocab, *placement)
    rows = bench.measure({f"{tokens:,} tokens": problem.fused, f"{10 * tokens:,} tokens": tenfold.fused})
    returned = [each.hidden.nbytes / 2**20 for each in (problem, tenfold)]
    note = "the peaks include the returned gradient of the hidden states: {:.0f} and {:.0f} MiB".format(*returned)
    yield Table(f"fused head at ten times the tokens: {shape}", rows, [note])


def _beside_the_peers(bench: Bench, problem: Problem, title: str) -> Table:
    bare_products = problem.bare_products()
    bare_products()
    contest = Contest(bench, expected=problem.by_autograd(problem.plain)())
    bench.require_close("the fused head", problem.fused(), contest.expected)
    for peer in bench.peers or PEERS:
        PEERS[peer](contest, problem)
    rows = bench.measure({"three bare GEMMs": bare_products, "fused head": problem.fused, **contest.contenders})
    table = Table(title, rows, contest.notes)
    if bench.on_gpu and not bench.small:
        milliseconds = 1e3 * rows["fused head"].median_seconds
        table.goals.append(Goal("fused head", milliseconds, GOAL_MILLISECONDS, " ms", more_is_better=False))
    return table
