"""Judges a run's curves against one baseline, step by step, or against the spread of several seeds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import stdtrit

from megatron_rl.runtime.errors import InputError
from megatron_rl.tracking.runs import Curve, Run, differences, flatten

DEFAULT_METRICS = ("train/loss", "train/grad_norm", "train/entropy", "reward/mean")

# Few seeds leave little power, so the chance of a false alarm is spent where shifts matter and show best.
FALSE_ALARM_RATE = 0.04
METRIC_WEIGHTS = {"reward/mean": 8, "train/entropy": 3}  # others have 1
WINDOWS = ((0, 1, 0.64), (0, 1 / 3, 0.03), (1 / 3, 2 / 3, 0.03), (2 / 3, 1, 0.3))  # start, end, weight
SMALLEST_SHIFT = 0.05  # of the metric's level; seeds that happen to agree closely must not make less an alarm
# An on-policy loss can be zero but for rare spikes, which may all miss a window of the seeds.
SPIKES_ALLOWED = {"train/loss": 2}
# Two or three seeds give intervals so wide that a collapse would pass. This much of a shift is judged as if by five.
GROSS_SHIFTS = {"reward/mean": 0.3, "train/entropy": 0.3}
ENOUGH_SEEDS = 5


@dataclass(frozen=True)
class Options:
    metrics: Sequence[str] = ()
    rtol: float = 1e-3
    atol: float = 1e-5
    steps: int | None = None  # judge only up to this step


@dataclass(order=True)
class Difference:
    step: int
    metric: str
    detail: str


@dataclass
class Comparison:
    method: str
    metrics: list[str]
    differences: list[Difference]  # the earliest first
    config: dict[str, list[Any]] = field(default_factory=dict)  # key -> the run's value, then each baseline's
    versions: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        if not self.differences:
            return f"agree: {', '.join(self.metrics)}, {self.method}"
        return f"differ: first at step {self.differences[0].step}, in {self.differences[0].metric}"


def compare(run: Run, baselines: list[Run], options: Options | None = None) -> Comparison:
    options = options or Options()
    runs = [run, *baselines]
    metrics = [name for name in options.metrics or DEFAULT_METRICS if all(name in each.curves for each in runs)]
    if not metrics or (options.metrics and len(metrics) < len(options.metrics)):
        name = next(name for name in options.metrics or DEFAULT_METRICS if name not in metrics)
        lacking = next(each for each in runs if name not in each.curves)
        held = ", ".join(list(lacking.curves)[:12]) or "no metrics at all"
        raise InputError(
            f"cannot compare: {lacking.path} has no {name} (it has {held}); "
            "translate another trainer's names with --map THEIRS=OURS"
        )
    total_weight = sum(METRIC_WEIGHTS.get(name, 1) for name in metrics)
    found = [end for end in _unfinished(runs, metrics[0]) if end.step <= (options.steps or end.step)]
    for name in metrics:
        curves = [{s: v for s, v in each.curves[name].items() if s <= (options.steps or s)} for each in runs]
        steps = sorted(set().union(*curves))
        if not steps:
            raise InputError(f"cannot compare: no run has {name} up to step {options.steps}")
        flaws = list(_flaws(name, runs, curves, steps))
        sound = [step for step in steps if not flaws or step < min(flaws).step]
        values = np.array([[curve[step] for step in sound] for curve in curves])
        if len(baselines) == 1:
            found += _step_by_step(name, sound, values, options)
        elif sound:
            rate = FALSE_ALARM_RATE * METRIC_WEIGHTS.get(name, 1) / total_weight
            found += _against_seeds(name, sound, values, rate, options)
        found += flaws
    one_to_one = f"step by step within {options.atol:g} + {options.rtol:g} × the value"
    by_spread = f"against the spread of {len(baselines)} baselines"
    if len(baselines) < ENOUGH_SEEDS:
        by_spread += f" (fewer than {ENOUGH_SEEDS} show only large shifts)"
    found.sort(key=lambda difference: difference.step)
    config = _varying([each.config for each in runs])
    versions = _varying([each.versions for each in runs])
    return Comparison(one_to_one if len(baselines) == 1 else by_spread, metrics, found, config, versions)


def _unfinished(runs: list[Run], metric: str) -> Iterator[Difference]:
    for run in runs:
        logged = run.curves[metric]
        steps = flatten(run.config).get("run.steps")  # another trainer's config may hold anything under `run`
        planned = steps if type(steps) is int and metric.startswith(("train/", "reward/")) else None
        missing = next((step for step in range(1, planned + 1) if step not in logged), None) if planned else None
        if missing or run.torn:
            yield Difference(missing or max(logged) + 1, metric, f"{run.path} ended early or lacks this step")


def _flaws(name: str, runs: list[Run], curves: list[Curve], steps: list[int]) -> Iterator[Difference]:
    for run, curve in zip(runs, curves):
        step = next((step for step in steps if not math.isfinite(curve.get(step, math.nan))), None)
        if step is not None:
            yield Difference(step, name, f"{'not finite' if step in curve else 'missing'} in {run.path}")


def _step_by_step(name: str, steps: list[int], values: np.ndarray, options: Options) -> list[Difference]:
    for step, (judged, other) in zip(steps, values.T):
        if abs(judged - other) > options.atol + options.rtol * max(abs(judged), abs(other)):
            return [Difference(step, name, f"{judged:.6g} against {other:.6g}")]
    return []


def _against_seeds(name: str, steps: list[int], values: np.ndarray, rate: float, options: Options) -> list[Difference]:
    found = []
    largest_spike = np.abs(values[1:] - np.median(values[1:], 0)).max()
    for start, end, weight in WINDOWS:
        first = round(start * len(steps))
        last = round(end * len(steps))
        if first == last:
            continue
        means = values[:, first:last].mean(1)
        judged = means[0]
        centre = means[1:].mean()
        room_for_spikes = SPIKES_ALLOWED.get(name, 0) * largest_spike / (last - first)
        allowed = max(_allowed_shift(name, means[1:], rate * weight, options), room_for_spikes)
        if abs(judged - centre) > allowed:
            span = f"steps {steps[first]} to {steps[last - 1]}"
            detail = f"mean {judged:.4g} over {span}, outside {centre:.4g} ± {allowed:.2g}"
            found.append(Difference(steps[_onset(values[:, :last], judged - centre)], name, detail))
    return sorted(found)[:1]


def _allowed_shift(name: str, means: np.ndarray, rate: float, options: Options) -> float:
    """Half of a Student prediction interval for one more seed's mean."""
    level = abs(means.mean())
    spread = means.std(ddof=1) * math.sqrt(1 + 1 / len(means))

    def interval(seeds: int) -> float:
        return stdtrit(seeds - 1, 1 - rate / 2) * spread

    allowed = interval(len(means))
    if len(means) < ENOUGH_SEEDS and name in GROSS_SHIFTS:
        allowed = min(allowed, max(interval(ENOUGH_SEEDS), GROSS_SHIFTS[name] * level))
    return max(allowed, options.atol + max(options.rtol, SMALLEST_SHIFT * (spread > options.atol)) * level)


def _onset(values: np.ndarray, direction: float) -> int:
    """Where a lasting shift most likely begins."""
    excess = (values[0] - values[1:].mean(0)) * np.sign(direction)
    return int(np.argmax(np.cumsum(excess[::-1])[::-1] / np.sqrt(np.arange(len(excess), 0, -1))))


def _varying(mappings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Runs that recorded nothing are not said to differ."""
    known = [mapping for mapping in mappings if mapping]
    keys = dict.fromkeys(key for other in known[1:] for key in differences(known[0], other) if key != "run.dir")
    return {key: [flatten(mapping).get(key) for mapping in mappings] for key in keys}
