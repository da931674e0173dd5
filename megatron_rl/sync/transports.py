"""What the ways of moving weights to the servers have in common."""

import functools
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config.schema import Config
from megatron_rl.policy.weights.plan import WeightPlan
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.weight_receiver import Member, WeightReceiver

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class Transport:
    """Every rank calls every method. A failure is raised on all of them."""

    needs_update_session = True  # whether SGLang must be told when the buckets begin and end

    def __init__(self, model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver]) -> None:
        self.model = model
        self.world = model.world
        self.config = config
        self.receiver = receiver
        self.on_gpu = model.world.device.type == "cuda"
        self.bucket_bytes = config.sync.bucket_bytes(self.on_gpu)
        self.folder = Path(config.run.dir).resolve() / "weights-in-transit"

    @functools.cached_property
    def plan(self) -> WeightPlan:
        return self.model.weights.planner.for_sync(self.bucket_bytes, self.config.sync.senders_per_stage)

    def send(self, members: list[Member], version: int) -> None:
        raise NotImplementedError

    def finish(self, version: int) -> None:
        """The servers go on generating."""
        self.receiver.ask(WeightReceiver.finish, version)

    def abandon(self) -> None:
        """Breaks off whatever a failed attempt has left under way."""
        self.receiver.ask(WeightReceiver.abandon)

    def close(self) -> None:
        if self.world.is_leader:  # whatever the method is now, an earlier launch may have left the folder
            shutil.rmtree(self.folder, ignore_errors=True)

    def advice(self, members: list[Member]) -> str:
        """What to add to the message when every attempt has failed."""
        return ""
