"""What the terminal shows: a progress bar, or plain lines when the output is a file."""

import io
import logging
import re
import sys
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import excerpt, printable
from megatron_rl.runtime.redaction import without_known_secrets

COLUMNS = {
    "reward/mean": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/grad_norm": "grad {:.3g}",
    "train/entropy": "entropy {:.3f}",
    "train/teacher_kl": "teacher KL {:.3f}",
    "critic/loss": "value loss {:.3g}",
    "rollout/logprob_gap": "gap {:.1e}",
    "eval/reward": "eval {:.3f}",
    "eval/loss": "eval loss {:.4f}",
    "time/step": "{:.1f} s",
}
_OF_A_SOURCE = re.compile(r"eval/(.+)/(?:reward|loss)")


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a live progress bar redirects sys.stdout.
        print(prefix + printable(record.getMessage()), flush=True)


def show_log() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    log.handlers = [_Lines()]
    log.propagate = False
    log.setLevel(logging.INFO)


def sample_line(sample: dict[str, Any]) -> str:
    """With the end of the response, which is where its answer is."""
    sample = without_known_secrets(sample)
    response = sample["response"]
    ending = repr(response) if len(response) <= 120 else f"...{response[-120:]!r}"
    facts = [f"reward {sample['reward']:g}"]
    facts += [f"answer {excerpt(sample['answer'], 40)}"] if sample["answer"] is not None else []
    facts += ["cut off"] if sample["truncated"] else []
    return f"  {', '.join(facts)}: ...{sample['prompt'][-50:]!r} -> {ending}"


class StepDisplay:
    def __init__(self, steps: int, done: int) -> None:
        self.steps = steps
        self.seconds = 0.0
        self.bar = None
        if sys.stdout.isatty():
            self.bar = Progress(BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
            self.task = self.bar.add_task("", total=steps, completed=done)

    def show(self, step: int, metrics: dict[str, Any]) -> None:
        parts = {name: text.format(metrics[name]) for name, text in COLUMNS.items() if name in metrics}
        if "time/step" in metrics:
            self.seconds = 0.7 * (self.seconds or metrics["time/step"]) + 0.3 * metrics["time/step"]
            parts["left"] = f"{timedelta(seconds=round(self.seconds * (self.steps - step)))} left"
        if self.bar:
            brief = [parts[name] for name in ("reward/mean", "train/loss", "left") if name in parts]
            self.bar.update(self.task, completed=step, description="  ".join(brief))
            self.bar.start()
            self.bar.console.show_cursor()  # a failure ends the process without tidying up
        if not self.bar or "eval/reward" in metrics or "eval/loss" in metrics:
            print(f"step {step}/{self.steps}  " + "  ".join(parts.values()), flush=True)
        sources = [f"{match[1]} {metrics[match[0]]:.3f}" for match in map(_OF_A_SOURCE.fullmatch, metrics) if match]
        if len(sources) > 1:
            print(printable("  eval: " + "  ".join(sources)), flush=True)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
