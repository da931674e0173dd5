"""What the benchmarks compare, and what they print."""

import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.helpers.ranks import world


def benchmark_goals():
    from megatron_rl.benchmarks import harness, head, update

    with (
        mock.patch.object(head, "GPU_SHAPE", (128, 32, 64)),
        mock.patch.object(torch, "compile", lambda function, **_: function),
        mock.patch.object(update, "GOAL_SHAPE", "small"),
        tempfile.TemporaryDirectory() as scratch,
    ):
        bench = harness.Bench(world(), repeats=1, shapes=["small"], small=False, scratch=Path(scratch))
        return str(next(head.run(bench))), *map(str, update.run(bench))


@pytest.mark.slow
@pytest.mark.cuda_path
def test_benchmarks_print_their_figures_beside_the_goals(cuda_ranks):
    of_head, of_update = cuda_ranks(1).run(benchmark_goals)[0]
    assert re.search(r"fused head: [\d.]+ ms; the goal on an H100 is at most 48 ms: (met|missed)", of_head)
    assert re.search(r"MFU: [\d.]+%; the goal on an H100 is at least 40%: missed", of_update)
