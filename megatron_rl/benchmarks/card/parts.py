"""The steps of each part, with the most telling first, since a part that runs out of time drops the last."""

import dataclasses
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.benchmarks.card.runner import Step

ROOT = Path(__file__).resolve().parents[3]
PART_SECONDS = 570
# Those that need one card, no further package and no network. Qwen3.5 would need flash-linear-attention.
ONE_RANK_TESTS = {
    "tests/policy/test_gpu.py": ("1-rank and not qwen3.5", "test_head", "shared_prefix", "resumed_run"),
    "tests/policy/test_saved_work.py": ("rounds_on_cuda and qwen3-1",),
    "tests/kernels/test_attention.py": ("each_choice", "more_blocks", "merged_attention"),
    "tests/kernels/test_start_up.py": ("filled_with_nan",),
}


@dataclasses.dataclass(frozen=True)
class Mode:
    small: bool
    null: bool

    @property
    def caveat(self) -> str | None:
        if self.null:
            return "they come from the null CUDA runtime, on which no kernel runs"
        return "they come from tiny sizes" if self.small else None

    @property
    def sizes(self) -> list[str]:
        """The null runtime computes every result on the CPU, which would take hours at full size."""
        return ["--small"] if self.small or self.null else []

    def module(self, *arguments: str) -> list[str]:
        wrapper = [str(ROOT / "tests/null_cuda/run.py")] if self.null else []
        return [sys.executable, *wrapper, "-m", *arguments]

    def step(self, name: str, seconds: float, function: str, *arguments: str) -> Step:
        """`function` is MODULE:NAME, where a module without dots is one of this folder."""
        whole_name = function if "." in function else f"{__package__}.{function}"
        return Step(name, self.module(f"{__package__}.step", whole_name, *arguments, *self.sizes), seconds, True)

    def bench(self, name: str, seconds: float, *arguments: str) -> Step:
        options = ["--device=cuda", f"--repeats={1 if self.sizes else 5}", *self.sizes]
        return Step(name, self.module("megatron_rl.cli", "bench", *arguments, *options), seconds, True)


def _results(mode: Mode) -> Iterator[Step]:
    """check the results: doctor, kernels, a full-size gradient and the one-rank tests"""
    yield Step("doctor", mode.module("megatron_rl.cli", "doctor", "--device=cuda"), 120)
    kernels = mode.step("kernels", 180, "checks:kernels")
    yield kernels
    yield mode.step("gradients", 150, "checks:gradients")
    # The tests find the null runtime by themselves.
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda_path"]
    selection = " or ".join(f"({test})" for tests in ONE_RANK_TESTS.values() for test in tests)
    yield Step("tests", [*pytest, *ONE_RANK_TESTS, "-k", selection], 300)

    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    not_installed = None if sanitizer else "compute-sanitizer is not installed"
    obstacle = "it needs a GPU" if mode.null else not_installed
    # In torch's large blocks of memory, an access beyond a tensor would pass for a valid one.
    watched = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(sanitizer), "--error-exitcode=1", *kernels.command]
    yield dataclasses.replace(kernels, name="sanitizer", command=watched, seconds=240, reason_to_skip=obstacle)


def _profiles(mode: Mode) -> Iterator[Step]:
    """profile the update of Qwen3-0.6B at three budgets, and one rank each of 8B and 30B"""
    yield mode.step("qwen3-0.6b", 240, "profiles:budgets_of_the_update")
    for recipe, ranks, groups in (("qwen3-8b", 8, 1), ("qwen3-30b-a3b", 16, 3)):
        yield mode.step(recipe, 200, "tests.benchmarks.lone_rank:profile", recipe, str(ranks), str(groups))


def _kernels(mode: Mode) -> Iterator[Step]:
    """time attention's kernels, grouped and FP8 products, and the peers' heads"""
    yield mode.step("attention", 180, "attention:candidates")
    yield mode.step("grouped-products", 60, "products:grouped")
    yield mode.step("fp8-products", 60, "products:scaled")
    for peers in (["torch", "megatron"], ["liger"], ["cut-cross-entropy"], ["verl"]):
        yield mode.bench(f"head-{peers[0]}", 150, "head", *(f"--peer={peer}" for peer in peers))


def _baselines(mode: Mode) -> Iterator[Step]:
    """time the update beside its baselines"""
    shapes = ["small", "small-episode"] if mode.sizes else ["qwen3-0.6b", "qwen3-0.6b-long", "qwen3-0.6b-episode"]
    for shape in shapes:
        yield mode.bench(shape, 300, "update", f"--shape={shape}")


PARTS: dict[str, Callable[[Mode], Iterator[Step]]] = {"1": _results, "2": _profiles, "3": _kernels, "4": _baselines}
