"""Times contenders in interleaved repeats, with their peak memory, and prints tables and JSON."""

import ctypes
import dataclasses
import gc
import importlib
import json
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from megatron_rl.benchmarks.tables import Timing, summarise_times
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.world import World
from megatron_rl.tracking.performance import device_name
from megatron_rl.tracking.run_folder import package_versions

type Contender = Callable[[], Sequence[Any]]


@dataclass
class Bench:
    world: World
    repeats: int
    shapes: Sequence[str]
    small: bool
    scratch: Path
    peers: Sequence[str] = ()  # of the head; by default all

    @property
    def on_gpu(self) -> bool:
        return self.world.device.type == "cuda"

    @property
    def dtype(self) -> Any:
        return "bfloat16" if self.on_gpu else "float32"

    def sized[T](self, small: T, on_cpu: T, on_gpu: T) -> T:
        if self.small:
            return small
        return on_gpu if self.on_gpu else on_cpu

    def measure(self, contenders: Mapping[str, Callable[[], object]], calls: int = 1) -> dict[str, Timing]:
        """Warm the contenders up first, which checking their results does. Memory is that of the first repeat.

        A repeat is the mean of so many `calls`, which hides the launch of a short kernel behind the one before it.
        """
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        peaks: dict[str, float] = {}
        for repeat in range(self.repeats):
            for name, run in contenders.items():
                peak = watch_memory(self.on_gpu) if repeat == 0 else lambda: 0
                seconds[name].append(self.seconds(run, 1 if self.small else calls))
                peaks.setdefault(name, peak() / 2**20)
        return {name: summarise_times(times, peaks[name]) for name, times in seconds.items()}

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        started = self._now()
        for _ in range(calls):
            run()
        return (self._now() - started) / calls

    def free_memory(self) -> None:
        gc.collect()  # the tensors of a run that failed hang in cycles with its traceback
        if self.on_gpu:
            torch.cuda.empty_cache()

    def require_close(self, name: str, got: Sequence[Any], expected: Sequence[Any]) -> None:
        for one, other in zip(map(torch.as_tensor, got), map(torch.as_tensor, expected), strict=True):
            error = (one.float() - other.float()).norm() / other.float().norm().clamp(min=1e-3)
            if not error <= (0.05 if self.on_gpu else 1e-3):
                raise RunError(f"{name} differs from the baseline by {error:.1e}, so it is not timed")

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    """Appends how long the block took."""
    started = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - started)


def watch_memory(on_gpu: bool = False, process: str | int = "self") -> Callable[[], int]:
    """Returns a function that gives the most bytes that have been in use beyond today's."""
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - allocated

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path(f"/proc/{process}/clear_refs").write_text("5")  # resets the high-water mark
    resident = high_water()
    return lambda: high_water() - resident


def run_benchmarks(names: Sequence[str], device: str, repeats: int, json_file: Path | None, **choices: Any) -> None:
    """`choices` are the remaining fields of Bench."""
    if json_file and not json_file.parent.is_dir():
        raise InputError(f"--json: there is no folder {json_file.parent}")
    world = World.join(device)
    if world.size > 1:
        raise InputError("the benchmarks are one process; run them without torchrun")
    hardware = f"{device_name(world.device)}, {torch.get_num_threads()} CPU threads"
    results: dict[str, Any] = {"hardware": hardware, "versions": package_versions(), "repeats": repeats, "tables": []}
    print(f"{hardware}, torch {torch.__version__}, {repeats} repeats\n")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            module = importlib.import_module(f"megatron_rl.benchmarks.{name}")
            for table in module.run(Bench(world, repeats, scratch=Path(scratch), **choices)):
                print(table, flush=True)
                results["tables"].append({"benchmark": name} | dataclasses.asdict(table))
                if json_file:
                    json_file.write_text(json.dumps(results, indent=1) + "\n")


@dataclass
class Contest:
    """Gathers the contenders of a table, each at the fastest of its settings that gives the right result."""

    bench: Bench
    expected: Sequence[Any]
    stops_at_a_difference: bool = False  # for results of ours, which a peer that disagrees puts in doubt
    contenders: dict[str, Contender] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def enter(self, name: str, contender: Contender) -> None:
        outcome = self._trial(name, contender)
        if isinstance(outcome, str):
            self.notes.append(f"left out {name}: {outcome}")
        else:
            self.contenders[name] = contender

    def enter_best[Setting](self, name: str, settings: Mapping[Setting, Contender]) -> Setting | None:
        """Returns the setting that won, if any worked."""
        seconds: dict[Setting, float] = {}
        faults: dict[str, list[str]] = {}
        for setting, contender in settings.items():
            outcome = self._trial(name, contender)
            if isinstance(outcome, str):
                faults.setdefault(outcome, []).append(str(setting))
            else:
                seconds[setting] = outcome
        self.notes += [f"left out {name} with {' or '.join(failed)}: {fault}" for fault, failed in faults.items()]
        if not seconds:
            return None
        best, *others = sorted(seconds, key=seconds.__getitem__)
        self.contenders[name] = settings[best]
        trials = "".join(f"; {setting} took {seconds[setting] / seconds[best]:.2f} times that" for setting in others)
        self.notes.append(f"{name} runs with {best}{trials}")
        return best

    def _trial(self, name: str, contender: Contender) -> float | str:
        """The seconds of a second run, since the first may compile, or else what went wrong."""
        self.bench.free_memory()
        try:
            self.bench.require_close(name, contender(), self.expected)
            return self.bench.seconds(contender)
        except Exception as error:  # a peer that this machine cannot run must not cost the other figures
            if isinstance(error, RunError) and self.stops_at_a_difference:
                raise
            message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""  # for a bare assert
            return f"{type(error).__name__}: {' '.join(message.split())[:160]}"
