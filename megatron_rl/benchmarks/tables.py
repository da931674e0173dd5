"""What the benchmarks print and write."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Timing:
    median_seconds: float
    min_seconds: float
    max_seconds: float
    peak_mib: float | None  # beyond what was allocated before the call


@dataclass
class Goal:
    """A figure that the project aims for on an H100."""

    name: str
    measured: float
    goal: float
    unit: str
    more_is_better: bool

    def __str__(self) -> str:
        is_met = self.measured >= self.goal if self.more_is_better else self.measured <= self.goal
        goal = f"{'at least' if self.more_is_better else 'at most'} {self.goal:g}{self.unit}"
        verdict = "met" if is_met else "missed"
        return f"{self.name}: {_figure(self.measured)}{self.unit}; the goal on an H100 is {goal}: {verdict}"


@dataclass
class Table:
    """Ratios are to the first row."""

    title: str
    rows: dict[str, Timing]
    notes: list[str] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    columns: dict[str, dict[str, float]] = field(default_factory=dict)  # further figures, by heading and row

    def __str__(self) -> str:
        width = max([44, *map(len, self.rows)]) + 2
        headings = f"{'':{width}}{'median s':>10}{'min to max':>22}{'× first':>9}{'peak MiB':>10}"
        lines = [self.title, headings + "".join(f"{heading:>11}" for heading in self.columns)]
        for name, row in self.rows.items():
            spread = f"{row.min_seconds:.3g} to {row.max_seconds:.3g}"
            ratio = row.median_seconds / next(iter(self.rows.values())).median_seconds
            peak = "" if row.peak_mib is None else f"{row.peak_mib:.0f}"
            further = "".join(f"{_figure(column[name]):>11}" for column in self.columns.values())
            lines.append(f"{name:{width}}{row.median_seconds:10.3g}{spread:>22}{ratio:9.2f}{peak:>10}{further}")
        return "\n".join([*map(str.rstrip, lines), *self.notes, *map(str, self.goals), ""])

    def rates(self, amount: float) -> dict[str, float]:
        """For each row, how much of `amount` it gets through in a second."""
        return {name: amount / row.median_seconds for name, row in self.rows.items()}


def _figure(value: float) -> str:
    """Three digits or more, and never an exponent."""
    decimals = 3 - sum(value >= power for power in (1, 10, 100))
    return f"{value:,.{decimals}f}"


def summarise_times(seconds: list[float], peak_mib: float | None = None) -> Timing:
    return Timing(statistics.median(seconds), min(seconds), max(seconds), peak_mib)
