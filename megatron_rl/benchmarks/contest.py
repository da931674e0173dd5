"""Gathers the contenders of a table, each at the fastest of its settings that gives the right result."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megatron_rl.benchmarks.harness import Bench
from megatron_rl.runtime.errors import RunError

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
        if isinstance(fault := self._trial(name, contender), str):
            self.notes.append(f"left out {name}: {fault}")
        else:
            self.contenders[name] = contender

    def enter_best[Setting](self, name: str, settings: Mapping[Setting, Contender]) -> Setting | None:
        """Returns the setting that won, if any worked."""
        seconds: dict[Setting, float] = {}
        faults: dict[str, list[str]] = {}
        for setting, contender in settings.items():
            if isinstance(outcome := self._trial(name, contender), str):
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
