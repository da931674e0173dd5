"""The memory estimate against the peak of torch's real allocator, traced at full size on the null CUDA runtime."""

import re
import subprocess
import sys

import pytest

from tests.helpers.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.cuda_path]
TRACES = [  # recipe, ranks, rank, prompt tokens, response tokens, groups and overrides
    "qwen3-0.6b 1 0 1024 896 2",
    "qwen3-0.6b 1 0 1024 128 8",
    "qwen3-0.6b 1 0 1024 128 8 train.recompute=attention",
    "qwen3-0.6b 1 0 1024 896 2 model.layers=transformer_engine",
    "qwen3-8b 8 0 1024 1920 1",
    "qwen3-8b 8 0 1024 128 8",
    "qwen3-32b 16 0 1024 7680 1",
    "qwen3-32b 16 15 1024 128 24",
    "qwen3-30b-a3b 16 0 1024 7680 1",
    "qwen3-30b-a3b 16 15 1024 128 24",
    "qwen3.5-4b 8 0 1024 1920 1",
    "qwen3.5-4b 8 0 1024 128 8",
    "qwen3.5-35b-a3b 16 0 1024 8 45",
    "glm-4.7-flash 16 0 1024 128 24",
    "deepseek-v3 256 0 1024 7680 4",
    "dr-kernel-8b 16 0 8192 8192 1",
    "dr-kernel-8b 16 0 2048 896 2",
    "dr-kernel-14b 16 0 8192 8192 1",
    "dr-kernel-14b 16 0 2048 896 2",
]
# The limit on gathered keys closes these microbatches at 37% of the token budget, which check cannot foresee.
PARTLY_FILLED = ["dr-kernel-8b 16 0 10240 128 2"]


def test_every_recipe_is_traced():
    assert {line.split()[0] for line in TRACES} == {file.stem for file in (ROOT / "configs/recipes").iterdir()}


@pytest.mark.parametrize("line", TRACES + PARTLY_FILLED)
def test_the_estimate_holds(line):
    recipe, *arguments = line.split()
    command = [sys.executable, "tests/null_cuda/trace.py", f"configs/recipes/{recipe}.yaml", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=400, check=True).stdout
    peak, estimate = map(float, re.search(r"peak ([\d.]+) \(estimate ([\d.]+)\)", output).groups())
    of_check = float(re.search(r"fullest microbatch: ([\d.]+)", output)[1])
    assert 0.95 * peak <= estimate <= 1.1 * peak
    assert of_check >= 0.95 * peak and (of_check <= 1.1 * peak or line in PARTLY_FILLED)
    assert re.search(r"all else \d\.\d\d", output)
