"""How often a comparison against five seeds raises an alarm:  python tests/seed_rates.py [RUN ...]

Without arguments it simulates curves. Given real runs that differ only in their seed, it resamples those.
"""

import sys
from pathlib import Path

import numpy as np

from megatron_rl.tracking.compare import DEFAULT_METRICS, compare
from megatron_rl.tracking.runs import Run, read_run

SHIFTS = {
    "another seed": lambda name, values: values,
    "entropy falls to 0.13/0.45": lambda name, v: (
        v * np.linspace(1, 0.13 / 0.45, len(v)) if name == "train/entropy" else v
    ),
    "reward 20% lower": lambda name, values: 0.8 * values if name == "reward/mean" else values,
}


def simulated(rng, steps=100, seed_spread=0.02):
    """Each metric has a lasting offset for its seed, and noise that carries over from step to step."""

    def noise(size):
        shocks = rng.normal(size=steps + 20)
        return size * np.convolve(shocks, 0.5 ** np.arange(21), "valid") * 0.75**0.5

    def offset():
        return 1 + seed_spread * rng.normal()

    learnt = 0.8 - 0.6 * np.exp(-4 * np.linspace(0, 1, steps))
    values = (
        noise(0.02),
        offset() * np.exp(noise(0.3)),
        0.45 * offset() + noise(0.02),
        learnt * offset() + noise(0.04),
    )
    return dict(zip(DEFAULT_METRICS, values))


def alarm_rates(draw_six, trials):
    def run(curves, shift=SHIFTS["another seed"]):
        return Run(Path("run"), {name: dict(enumerate(shift(name, values), 1)) for name, values in curves.items()})

    draws = [draw_six() for _ in range(trials)]
    return {
        name: np.mean(
            [bool(compare(run(own, shift), [run(other) for other in others]).differences) for own, *others in draws]
        )
        for name, shift in SHIFTS.items()
    }


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    real = [
        {name: np.array(list(read_run(Path(p)).curves[name].values())) for name in DEFAULT_METRICS}
        for p in sys.argv[1:]
    ]
    if real:
        print(f"{len(real)} real runs", alarm_rates(lambda: [real[i] for i in rng.permutation(len(real))[:6]], 2000))
    for spread in () if real else (0, 0.02, 0.04):
        print(
            f"seed spread {spread}",
            alarm_rates(lambda s=spread: [simulated(rng, seed_spread=s) for _ in range(6)], 2000),
        )
