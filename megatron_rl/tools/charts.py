"""The report's charts, as inline SVG."""

import io
import math
import re
from dataclasses import dataclass
from statistics import fmean

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megatron_rl.tracking.runs import Run

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
TIME_PARTS = {"time/rollout": "#0072b2", "time/train": "#e69f00", "time/sync": "#009e73"}
STYLE = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@dataclass
class Family:
    """Runs that differ only in their seed. They share a colour and a band."""

    runs: list[Run]
    colour: str


def curve_chart(metric: str, families: list[Family], marked_step: int | None) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        axes = Figure(figsize=(3.9, 2.4), layout="constrained").subplots()
        for order, family in reversed(list(enumerate(families))):
            curves = [run.curves[metric] for run in family.runs if metric in run.curves]
            steps = sorted(set().union(*curves))
            values = np.ma.masked_invalid([[curve.get(step, math.nan) for step in steps] for curve in curves])
            if len(curves) > 1:
                axes.fill_between(steps, values.min(0), values.max(0), color=family.colour, alpha=0.2, linewidth=0)
            if curves:  # later runs are wider and lie below, so that equal curves all stay visible
                style = {"linewidth": 1.3 if order == 0 else 2.6, "alpha": 1 if order == 0 else 0.55}
                axes.plot(steps, values.mean(0), color=family.colour, marker="." if len(steps) < 30 else "", **style)  # type: ignore[arg-type]
        if marked_step is not None:
            axes.axvline(marked_step, color="#b00020", linestyle=":", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.2)
        axes.set_xlabel("step")
        return _svg(axes)


def mean_seconds(run: Run) -> dict[str, float]:
    return {part: fmean(run.curves[part].values()) for part in TIME_PARTS if run.curves.get(part)}


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    axes.figure.savefig(text, format="svg")  # type: ignore[union-attr]
    svg = text.getvalue()
    return re.sub(r'<metadata>.*?</metadata>| xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :], flags=re.DOTALL)
