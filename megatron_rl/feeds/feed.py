"""What the loop asks of the place that its batches come from.

Every rank calls every method. Only rank 0 has the inputs and gets the batches; the others get None. A feed that cannot
go on raises RolloutFailed on every rank, so that the last step can still be saved.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.checks.inspection import Inspection
from megatron_rl.config.kinds import JobKind
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch, Evaluation, UsedPrompts
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.policy.trainer import Trainer
from megatron_rl.runtime.world import World

if TYPE_CHECKING:
    from megatron_rl.prompts.task import Task


@dataclass
class Inputs:
    """What the checks before a job have read."""

    inspection: Inspection
    facts: list[tuple[str, str]] = field(default_factory=list)  # labelled lines that `check` and a launch print
    task: "Task | None" = None  # data.train and data.eval
    replay: RolloutFile | None = None


@dataclass
class FeedSetup:
    world: World
    config: Config
    model_folder: Path
    task: "Task | None" = None
    replay: RolloutFile | None = None
    used_prompts: UsedPrompts = field(default_factory=UsedPrompts)  # by the steps before a resume


class Feed:
    """A feed needs only `next_batch`. The methods come in the order in which a job calls them."""

    @classmethod
    def inspect(cls, inputs: Inputs) -> None:
        """Checks the feed's own settings and files for `check` and before a launch, on rank 0 alone."""

    def __init__(self, setup: FeedSetup) -> None:
        """Comes before the trainer is built, so a process that is started here loads while the trainer does."""

    def connect(self, trainer: Trainer, while_waiting: Callable[[], None] = lambda: None) -> None:
        """In a long wait for a batch, all ranks should call `while_waiting` once a second."""

    def publish(self, version: int) -> dict[str, float]:
        """The weights have been trained for this many steps. Returns the metrics of any sync."""
        return {}

    def next_batch(self, step: int) -> Batch | None:
        """Steps count from 1. A resume begins at a later one."""
        raise NotImplementedError

    def free_devices(self) -> None:
        """Gives the GPUs back to the trainer, if the feed has borrowed them."""

    def check_batch(self, step: int, batch: Batch | None) -> None:
        """Raises if the batch must not be trained."""

    def check_update(self, step: int, metrics: dict[str, float]) -> None:
        """Raises if the update's metrics show that it must not be kept."""

    def evaluate(self) -> Evaluation | None:
        """Only a job with data.eval calls this."""

    def close(self) -> None:
        """Ends every process that the feed has started."""


def feed_class(kind: JobKind) -> type[Feed]:
    """Its module is imported only now, since a replay must run without the packages that live rollouts need."""
    feed: type[Feed] = importlib.import_module(f"megatron_rl.feeds.{kind.name}").FEED
    return feed
