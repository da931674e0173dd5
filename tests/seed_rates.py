"""How often a comparison against five seeds raises an alarm:  python -m tests.seed_rates [--train N | RUN ...]

Without arguments it simulates curves. Given real runs that differ only in their seed, it resamples those.
`--train N` makes N such runs first: a tiny model against a real SGLang server.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from megatron_rl.tools.compare import DEFAULT_METRICS, compare
from megatron_rl.tracking.runs import Run, read_run
from tests.helpers.tiny_seeds import train_seeds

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


def real_curves(folders):
    return [{name: np.array(list(read_run(f).curves[name].values())) for name in DEFAULT_METRICS} for f in folders]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--train", type=int, metavar="N")
    parser.add_argument("--set", nargs="*", default=[], metavar="section.key=value")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        real = real_curves(
            train_seeds(arguments.train, arguments.set, Path(scratch)) if arguments.train else arguments.runs
        )
    if real:
        rewards = np.array([curves["reward/mean"] for curves in real])
        spread = rewards.mean(1).std(ddof=1) / rewards.mean()
        for name in ("reward/mean", "train/entropy"):
            first, *_, last = np.mean([curves[name] for curves in real], 0)
            print(f"{len(real)} real runs: {name} from {first:.2f} to {last:.2f}")
        print(f"seed spread {spread:.3f}", alarm_rates(lambda: [real[i] for i in rng.permutation(len(real))[:6]], 2000))
    for spread in () if real else (0, 0.02, 0.04):
        print(
            f"seed spread {spread}",
            alarm_rates(lambda s=spread: [simulated(rng, seed_spread=s) for _ in range(6)], 2000),
        )


if __name__ == "__main__":
    main()
