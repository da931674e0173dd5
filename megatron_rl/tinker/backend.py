"""The loop of the trainer's ranks under the Tinker API."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

from megatron_rl.config.schema import Config
from megatron_rl.feeds.feed import FeedSetup
from megatron_rl.feeds.live import LiveFeed
from megatron_rl.models.families import read_architecture
from megatron_rl.models.hf.hub import download_model
from megatron_rl.models.hf.overrides import folder_with_overrides
from megatron_rl.models.hf.reader import WeightFiles
from megatron_rl.policy.startup import start_trainer
from megatron_rl.runtime import log, network, watchdog
from megatron_rl.runtime.errors import InputError, RolloutFailed
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.world import World
from megatron_rl.sync.folders import AdapterFolder, FrozenFolder
from megatron_rl.tinker import commands
from megatron_rl.tinker.service import Setup, TinkerService
from megatron_rl.tracking.run_folder import lock_run_folder
from megatron_rl.tracking.stop_requests import StopRequests

if TYPE_CHECKING:
    from megatron_rl.tinker.models import Models

KEY_VARIABLE = "TINKER_API_KEY"


class TinkerServers(LiveFeed):
    service = TinkerService


def serve_clients(config: Config, world: World) -> None:
    backend = Backend(config, world)
    backend.run()
    backend.close()


class Backend:
    def __init__(self, config: Config, world: World) -> None:
        self.world = world
        path = Path(config.run.dir)
        key = os.environ.pop(KEY_VARIABLE, "")  # so that no server inherits it
        world.on_leader(lambda: _require_key_and_port(key, config))
        self.lock = world.on_leader(lambda: lock_run_folder(path))
        self.stop_requests = StopRequests(world, path)
        world.on_leader(lambda: download_model(config.model.path))
        folder = folder_with_overrides(download_model(config.model.path), config.model.overrides, path)
        fingerprint = _fingerprint(folder, world)
        (path / "logs").mkdir(parents=True, exist_ok=True)

        self.servers = TinkerServers(FeedSetup(world, config, folder))
        self.trainer = start_trainer(world, folder, config.model, config.parallel, config.train, config.optimizer, 1.0)
        watchdog.watch_progress(path / "logs" / f"rank-{world.rank}.log", config.run.timeout_seconds)
        log.info(f"back end: {world.device.type}, {self.trainer.model.description}")
        self.servers.connect(self.trainer)
        transport = self.servers.weights.transport
        self.serves_adapters = isinstance(transport, AdapterFolder)
        if isinstance(transport, AdapterFolder):  # each sampler has its own, which the service loads
            self.servers.weights.transport = FrozenFolder(transport.client, transport.folder, transport.model)

        from megatron_rl.tinker.models import AdapterModels, WholeModel  # which import Megatron

        name = config.tinker.model_name or config.model.path
        self.models: Models
        if config.model.lora:
            self.models = AdapterModels(self.trainer, name)
        else:
            self.models = WholeModel(self.trainer, fingerprint, config.run.seed)
        base = commands.Snapshot(commands.BASE, None, self.models.probe())
        self.version = 0
        self.servers.publish(self.version)
        self.service = cast("LeadersWorker[TinkerService]", self.servers.process.service)
        setup = Setup(key, name, fingerprint, base, self.serves_adapters, self.servers.gpu_turns is not None)
        self.service.ask(TinkerService.open, setup)
        address = network.host_and_port(config.tinker.host, config.tinker.port)
        log.info(f"serving {name}; clients set TINKER_BASE_URL=http://{address} and the same {KEY_VARIABLE}")

    def run(self) -> None:
        """Until it is asked to stop or the servers are lost. Either way, models with unsaved steps are saved first."""
        self.stop_requests.also_on_interrupt()
        self.lost_servers: RolloutFailed | None = None
        outcome: object = None
        reason = None
        while True:
            reason = reason or self.stop_requests.reason(str(self.lost_servers or ""))
            command = self.world.broadcast(self.service.ask(TinkerService.next_command, outcome, bool(reason)))
            if isinstance(command, commands.Stop):
                break
            try:
                outcome = self._carry_out(command) if command else None
            except InputError as error:
                outcome = error
            except RolloutFailed as error:
                outcome = self.lost_servers = error
        if self.lost_servers:
            raise self.lost_servers
        log.info(f"stopped, since {reason}")

    def close(self) -> None:
        self.servers.close()
        self.stop_requests.clear()
        self.trainer.groups.close()
        watchdog.stop_watching_progress()

    def _carry_out(self, command: commands.ModelCommand | commands.Forget | commands.Serve) -> object:
        match command:
            case commands.Forget():
                self.models.forget(command.name)
            case commands.Serve():
                self._serve(command)
            case _:
                self.servers.free_devices()
                return self.models.carry_out(command)
        return None

    def _serve(self, command: commands.Serve) -> None:
        needs_other_weights = not self.serves_adapters and self.models.shown != command.snapshot.name
        if needs_other_weights or not command.only_stale:
            self.servers.free_devices()
        if needs_other_weights:
            self.models.show(command.snapshot)
        if not command.only_stale:
            self.version += 1
        self.servers.weights.sync(self.version, command.only_stale)


def _fingerprint(folder: Path, world: World) -> str:
    """It is the same whether or not model.lora.targets have untied the model."""
    files = WeightFiles(folder, dataclasses.replace(read_architecture(folder), tied_embeddings=False))
    files.verify(world)
    return str(world.broadcast(files.fingerprint() if world.is_leader else None))


def _require_key_and_port(key: str, config: Config) -> None:
    """At once, and not after the model has loaded."""
    if not key.startswith("tml-") or key == "tml-":
        raise InputError(f"set {KEY_VARIABLE} to a secret that starts with tml-, such as tml-$(openssl rand -hex 24)")
    host = config.tinker.host
    try:
        network.listen(host, config.tinker.port).close()
    except OSError as error:
        address = network.host_and_port(host, config.tinker.port)
        raise InputError(f"tinker.host, tinker.port: cannot listen at {address}: {error.strerror}") from None
