"""Moves weights or adapters to the servers through a folder on the file system that they share with the trainer."""

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.checkpoints.export import export_adapter, export_model
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.pauses import Member, Pause
from megatron_rl.servers.weight_client import WeightClient
from megatron_rl.sync.weight_sync import Transport

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model


class StoredFolder(Transport):
    """The servers load a Hugging Face folder that is there already, and perhaps an adapter beside it."""

    description = "a folder"

    def __init__(self, client: LeadersWorker[WeightClient], folder: Path, adapter: str | None = None) -> None:
        super().__init__(client)
        self.folder = folder
        self.adapter = adapter

    def send(self, pause: Pause) -> int:
        self.client.ask(WeightClient.load_folder, str(self.folder))
        if self.adapter:
            self.client.ask(WeightClient.load_adapter, self.adapter)
        return self._bytes_read(pause)

    def _bytes_read(self, pause: Pause) -> int:
        files = self.folder.glob("*.safetensors") if self.world.is_leader else []
        return sum(file.stat().st_size for file in files) * pause.ranks


class ModelFolder(StoredFolder):
    """The folder is written anew for each sync."""

    def __init__(self, client: LeadersWorker[WeightClient], folder: Path, model: "Model") -> None:
        super().__init__(client, folder)
        self.model = model

    def send(self, pause: Pause) -> int:
        export_model(self.model, self.folder, plain=True)
        return super().send(pause)


class FrozenFolder(ModelFolder):
    """Sees to it that the servers hold the weights without any adapter."""

    description = "the frozen weights"
    given_frozen_weights: frozenset[Member] = frozenset()

    def send(self, pause: Pause) -> int:
        # An attached server holds whatever an earlier job or an evaluation has left there.
        foreign = {member for member in pause.members if member.started_from != str(self.model.folder)}
        if not self.world.broadcast(bool(foreign - self.given_frozen_weights)):
            return 0
        assert self.model.adapters
        with self.model.adapters.switched_off():
            sent = super().send(pause)
        self.given_frozen_weights |= foreign
        return sent

    def advice(self, members: list[Member]) -> str:
        return ". The servers must see run.dir at the same path; if they cannot, set model.lora.sync=merged"


class AdapterFolder(FrozenFolder):
    """The servers keep the frozen weights, and load each new adapter beside them."""

    description = "an adapter"

    def send(self, pause: Pause) -> int:
        super().send(pause)
        export_adapter(self.model, self.folder)
        self.client.ask(WeightClient.load_adapter, str(self.folder))
        return self._bytes_read(pause)
