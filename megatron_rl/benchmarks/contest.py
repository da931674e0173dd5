"""Gathers the contenders of a table, each at the fastest of its settings that gives the right result."""

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from megatron_rl.benchmarks.harness import Bench

type Contender = Callable[[], Sequence[Any]]


class Contest:
    def __init__(self, bench: Bench, expected: Sequence[Any], stops_at_a_difference: bool = False) -> None:
        """`stops_at_a_difference` is for results of ours, which a peer that disagrees puts in doubt."""
        self.bench = bench
        self.expected = expected
        self.stops_at_a_difference = stops_at_a_difference
        self.contenders: dict[str, Contender] = {}
        self.notes: list[str] = []

    def enter(self, name: str, contender: Contender) -> None:
        if fault := self._fault(name, contender):
            self.notes.append(f"left out {name}: {fault}")
        else:
            self.contenders[name] = contender

    def enter_best[Setting](self, name: str, settings: Mapping[Setting, Contender]) -> Setting | None:
        """Returns the setting that won, if any worked."""
        seconds: dict[Setting, float] = {}
        faults: dict[str, list[str]] = {}
        for setting, contender in settings.items():
            if fault := self._fault(name, contender):  # this first run also compiles whatever it needs
                faults.setdefault(fault, []).append(str(setting))
            else:
                seconds[setting] = self.bench.seconds(contender)
        self.notes += [f"left out {name} with {' or '.join(failed)}: {fault}" for fault, failed in faults.items()]
        if not seconds:
            return None
        best, *others = sorted(seconds, key=seconds.__getitem__)
        self.contenders[name] = settings[best]
        trials = "".join(f"; {setting} took {seconds[setting] / seconds[best]:.2f} times that" for setting in others)
        self.notes.append(f"{name} runs with {best}{trials}")
        return best

    def _fault(self, name: str, contender: Contender) -> str | None:
        results = None
        try:
            results = contender()
            self.bench.require_close(name, results, self.expected)
            return None
        except Exception as error:  # a peer that this machine cannot run must not cost the other figures
            if results is not None and self.stops_at_a_difference:
                raise
            fault = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
        gc.collect()  # the failed attempt's tensors hang in cycles with its traceback
        if self.bench.on_gpu:
            torch.cuda.empty_cache()
        return fault
