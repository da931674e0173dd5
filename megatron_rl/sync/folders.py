"""Moves weights or adapters to the servers through a folder on the file system that they share with the trainer."""

from typing import TYPE_CHECKING

from megatron_rl.checkpoints.export import export_adapter, export_model
from megatron_rl.config.schema import Config
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.weight_receiver import Member, WeightReceiver
from megatron_rl.sync.transports import Transport

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class Folder(Transport):
    """The servers load a Hugging Face folder."""

    needs_update_session = False

    def send(self, members: list[Member], version: int) -> None:
        export_model(self.model, self.folder, plain=True)
        self.receiver.ask(WeightReceiver.load_folder, str(self.folder), version)


class AdapterFolder(Transport):
    """The servers keep the frozen weights, and load each new adapter beside them."""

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
