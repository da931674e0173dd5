"""What the ways of moving weights to the servers have in common, and the simplest of them: a folder."""

import functools
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.checkpoints.export import export_adapter, export_model
from megatron_rl.config.schema import Config
from megatron_rl.policy.weight_plan import Plan
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.weight_receiver import Member, WeightReceiver

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class Transport:
    """Every rank calls every method. A failure is raised on all of them."""

    needs_update_session = True  # whether SGLang must be told when the buckets begin and end

    def __init__(self, model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver]) -> None:
        self.model, self.world, self.config, self.receiver = model, model.world, config, receiver
        self.on_gpu = model.world.device.type == "cuda"
        self.bucket_bytes = config.sync.bucket_bytes(self.on_gpu)
        self.folder = Path(config.run.dir).resolve() / "weights-in-transit"

    @functools.cached_property
    def plan(self) -> Plan:
        return self.model.weights.planner.for_sync(self.bucket_bytes, self.config.sync.senders_per_stage)

    def send(self, members: list[Member], version: int) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Breaks off whatever a failed attempt has left under way."""

    def forget(self, servers: list[tuple[str, int]]) -> None:
        """These servers, by name and incarnation, have left their groups."""

    def close(self) -> None:
        if self.world.is_leader:  # whatever the method is now, an earlier launch may have left the folder
            shutil.rmtree(self.folder, ignore_errors=True)

    def advice(self, members: list[Member]) -> str:
        """What to add to the message when every attempt has failed."""
        return ""


class Folder(Transport):
    """The servers load a Hugging Face folder from the file system that they share with the trainer."""

    needs_update_session = False

    def send(self, members: list[Member], version: int) -> None:
        export_model(self.model, self.folder, plain=True)
        self.receiver.ask(WeightReceiver.load_folder, str(self.folder), version)


class AdapterFolder(Transport):
    """The servers keep the frozen weights, and load each new adapter from the file system that they share."""

    needs_update_session = False

    def __init__(self, model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver]) -> None:
        super().__init__(model, config, receiver)
        self.given_frozen_weights: set[tuple[str, int]] = set()  # servers, by name and incarnation

    def send(self, members: list[Member], version: int) -> None:
        # An attached server holds whatever an earlier job or an evaluation has left there.
        foreign = {(m.name, m.incarnation) for m in members if m.started_from != str(self.model.folder)}
        if self.world.broadcast(bool(foreign - self.given_frozen_weights)):
            self._send_frozen_weights(version)
            self.given_frozen_weights |= foreign
        export_adapter(self.model, self.folder)
        self.receiver.ask(WeightReceiver.load_adapter, str(self.folder), version)

    def _send_frozen_weights(self, version: int) -> None:
        assert self.model.adapters
        with self.model.adapters.switched_off():
            export_model(self.model, self.folder, plain=True)
        self.receiver.ask(WeightReceiver.load_folder, str(self.folder), version)

    def advice(self, members: list[Member]) -> str:
        return ". The servers must see run.dir at the same path; if they cannot, set model.lora.sync=merged"
