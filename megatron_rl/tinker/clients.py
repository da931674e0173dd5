"""The clients' sessions, with their models and samplers.

A session ends when its client says so. One that has gone silent ends only if another client needs its place, or after a
day, and its models' unsaved steps are saved first.
"""

import asyncio
import contextlib
import shutil
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tinker import types

from megatron_rl.config.schema import Config
from megatron_rl.episodes.spec import derive_seed
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, excerpt
from megatron_rl.runtime.threads import RunningTasks
from megatron_rl.tinker import commands
from megatron_rl.tinker.commands import Snapshot
from megatron_rl.tinker.results import Results
from megatron_rl.tinker.sampling import Sampling
from megatron_rl.tinker.store import Address, Facts, NotFound, Store
from megatron_rl.tinker.training import TrainingModel

SILENT_SECONDS = 30  # a client sends a heartbeat every 10
ABANDONED_SECONDS = 24 * 3600
MOST_SESSIONS = 10_000
MOST_SAMPLERS = 100_000  # of a session
WHOLE_SNAPSHOTS = 4  # without a name, which take as much host memory as the model each
PARTS = ("train_attn", "train_mlp", "train_unembed")
UNSAVED = "unsaved"  # the name of the state that is saved for a client


@dataclass(eq=False)
class Weights:
    """What one or more samplers use."""

    snapshot: Snapshot | None  # None once it is gone
    path: str | None = None
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class Session:
    name: str
    heard_at: float = field(default_factory=time.monotonic)
    unnamed: list[Weights] = field(default_factory=list)  # which end with it
    in_flight: dict[str, Weights] = field(default_factory=dict)  # by model: those that follow its updates
    samplers: dict[str, Weights] = field(default_factory=dict)

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.heard_at


class Clients:
    def __init__(self, config: Config, base_model: str, fingerprint: str, sampling: Sampling) -> None:
        self.config = config
        self.base_model = base_model
        self.fingerprint = fingerprint
        self.sampling = sampling
        self.turns = sampling.turns
        self.store = Store(Path(config.run.dir))
        self.results = Results()
        self.sessions: dict[str, Session] = {}
        self.models: dict[str, TrainingModel] = {}
        self.being_deleted: set[Address] = set()
        self.background = RunningTasks()

    def new_session(self) -> Session:
        if len(self.sessions) >= MOST_SESSIONS:
            raise InputError(f"this server has {MOST_SESSIONS:,} sessions already; close the clients that are done")
        session = Session(str(uuid.uuid4()))
        self.sessions[session.name] = session
        return session

    def end_abandoned_sessions(self) -> None:
        for session in [session for session in self.sessions.values() if session.silent_seconds > ABANDONED_SECONDS]:
            self.end(session, saves=True)

    def session(self, name: str) -> Session:
        """`name` is its own, or that of one of its models or samplers. It counts as heard from."""
        if not (session := self.sessions.get(name.partition(":")[0])):
            raise NotFound(
                f"the session of {excerpt(name)} has ended, or the server has restarted; make a new ServiceClient, "
                f"and load a saved state. Steps that were not saved may be in the model's state called {UNSAVED}"
            )
        session.heard_at = time.monotonic()
        return session

    def model(self, name: str) -> TrainingModel:
        self.session(name)
        if name not in self.models:
            raise NotFound(f"there is no model {excerpt(name)}")
        return self.models[name]

    def end(self, session: Session, saves: bool) -> None:
        """Calls that its models have been sent still run."""
        del self.sessions[session.name]
        self.background.start(self._end(session, saves))

    async def create(self, name: str, request: types.CreateModelRequest) -> None:
        self._require_ours(request.base_model, request.optimizer_config)
        if not request.lora_config and self.config.model.lora:
            raise InputError("this server trains adapters, so it needs a lora_config")
        lora = request.lora_config or types.LoraConfig(rank=0)
        parts = {part: getattr(lora, part) for part in PARTS}
        if not any(parts.values()):
            raise InputError(f"one of {', '.join(PARTS)} must be true")
        seed = derive_seed(self.config.run.seed, name) if lora.seed is None else lora.seed
        await self._open(commands.Create(name, lora.rank, seed, parts), parts, request.user_metadata)

    async def load(self, name: str, request: types.LoadWeightsRequest) -> None:
        self._require_ours(request.base_model, request.optimizer_config)
        address = Address.of(request.path)
        facts = self._fitting_facts(address)
        if address.kind != "weights" and (request.optimizer or facts.rank is None):
            raise InputError(f"{address} is for sampling, and has no training state; give a path from save_state")
        command = commands.Load(name, self.store.folder(address), facts.updates if request.optimizer else None)
        await self._open(command, facts.parts, request.user_metadata)

    async def close_model(self, model: TrainingModel, saves: bool = False) -> None:
        try:
            async with model.turn(even_if_closed=True):
                model.is_open = False
                if saves and model.has_unsaved_steps:
                    log.info(f"saved {await model.save_state(UNSAVED, True, None)}, since its client had not")
        except (InputError, OSError) as error:
            log.warning(f"while {model.name} was closed: {error}")
        await self.turns.run(commands.Forget(model.name))
        self.models.pop(model.name, None)

    def add_sampler(self, session: Session, number: int, weights: Weights) -> str:
        if len(session.samplers) >= MOST_SAMPLERS:
            raise InputError(f"a session may make {MOST_SAMPLERS:,} samplers; make a new ServiceClient")
        name = f"{session.name}:sample:{number}"
        session.samplers.setdefault(name, weights)
        return name

    def saved_weights(self, path: str | None, base_model: str | None) -> Weights:
        self._require_ours(base_model)
        if path is None:
            return Weights(self.sampling.base)
        address = Address.of(path)
        facts = self._fitting_facts(address)
        if address.kind != "sampler_weights":
            raise InputError(f"{address} is a training state; give a path from save_weights_for_sampler")
        return Weights(Snapshot(facts.snapshot, self.store.folder(address), facts.probe, facts.dtype), path)

    async def unnamed_weights(self, model: TrainingModel, follows_updates: bool) -> Weights:
        async with model.turn():
            session = self.session(model.name)
            weights = Weights(await model.snapshot(self.store.new_draft() if self.config.model.lora else None))
        if follows_updates and (shared := session.in_flight.get(model.name)):
            self._retire(shared)
            shared.snapshot = weights.snapshot
            return shared
        if follows_updates:
            session.in_flight[model.name] = weights
        else:
            session.unnamed.append(weights)
        if not self.config.model.lora and len(session.unnamed) > WHOLE_SNAPSHOTS:
            session.unnamed.sort(key=lambda each: each.used_at)
            self._retire(session.unnamed.pop(0))
        return weights

    def snapshot_of(self, sampler: str) -> Snapshot:
        session = self.session(sampler)
        if not (weights := session.samplers.get(sampler)):
            raise NotFound(f"there is no sampler {excerpt(sampler)}")
        weights.used_at = time.monotonic()
        if weights.snapshot:
            return weights.snapshot
        if weights.path:
            raise InputError(f"{weights.path} has been deleted")
        raise InputError(
            f"a server that trains all weights keeps only the last {WHOLE_SNAPSHOTS} used samplers without a name; "
            "use save_weights_for_sampler for one that must last"
        )

    async def delete(self, address: Address) -> None:
        """Samples that have begun end first."""
        for session in self.sessions.values():
            for weights in session.samplers.values():
                if weights.path == str(address):
                    weights.snapshot = None
        self.being_deleted.add(address)
        try:
            with contextlib.suppress(InputError):  # a damaged folder can be deleted too
                await self.sampling.release(self.store.facts(address).snapshot)
            await asyncio.to_thread(self.store.delete, address)
        finally:
            self.being_deleted.discard(address)

    async def _open(self, command: commands.Create | commands.Load, parts: dict[str, bool], metadata: Any) -> None:
        await self._wait_for_room()
        session = self.session(command.model)
        facts = Facts(
            base_model=self.base_model,
            fingerprint=self.fingerprint,
            dtype=self.config.model.dtype,
            rank=None,
            parts=parts,
            model_metadata=metadata,
        )
        model = self.models[command.model] = TrainingModel(command.model, session.name, facts, self.turns, self.store)
        try:
            async with model.turn():
                facts.rank = await self.turns.run(command)
        except Exception:
            del self.models[model.name]
            raise

    async def _wait_for_room(self) -> None:
        """A client that was killed a moment ago has not been silent for long yet."""
        most = self.config.tinker.max_models if self.config.model.lora else 1
        began = time.monotonic()
        while len(self.models) >= most:
            owners = [self.sessions.get(model.session) for model in self.models.values()]
            if all(owners):  # otherwise one is ending already
                quietest = max(filter(None, owners), key=lambda session: session.silent_seconds)
                if quietest.silent_seconds > SILENT_SECONDS:
                    self.end(quietest, saves=True)
                elif quietest.heard_at > began:
                    limit = f"{most} models (tinker.max_models)" if self.config.model.lora else "one model at a time"
                    raise InputError(f"this server trains {limit}, and has no room; close a ServiceClient that has one")
            await asyncio.sleep(0.1)

    async def _end(self, session: Session, saves: bool) -> None:
        for name in self.results.of_session(session.name):
            if ":sample:" in name:
                self.results.drop(name)
        models = [model for model in self.models.values() if model.session == session.name]
        await asyncio.gather(*(self.close_model(model, saves) for model in models))
        for weights in (*session.unnamed, *session.in_flight.values()):
            self._retire(weights)
        self.sampling.records.drop_those_of(session.name)

    def _retire(self, weights: Weights) -> None:
        async def remove(snapshot: Snapshot) -> None:
            await self.sampling.release(snapshot.name)
            if snapshot.folder:
                await asyncio.to_thread(shutil.rmtree, snapshot.folder, ignore_errors=True)
            else:
                await self.turns.run(commands.Forget(snapshot.name))

        if weights.snapshot:
            self.background.start(remove(weights.snapshot))
        weights.snapshot = None

    def _fitting_facts(self, address: Address) -> Facts:
        if address in self.being_deleted:
            raise NotFound(f"{address} is being deleted")
        facts = self.store.facts(address)
        if facts.fingerprint != self.fingerprint:
            raise InputError(f"{address} was trained from {facts.base_model}, whose weights are not this server's")
        lora = self.config.model.lora
        if (facts.rank is None) != (lora is None):
            raise InputError(f"{address} needs a server {'without' if lora else 'with'} model.lora")
        if lora and facts.rank and facts.rank > lora.rank:
            raise InputError(f"{address} has the rank {facts.rank}, above the server's model.lora.rank of {lora.rank}")
        return facts

    def _require_ours(self, base_model: str | None, optimizer: Any = None) -> None:
        if base_model not in (None, self.base_model, self.config.model.path):
            raise InputError(f"this server has the model {self.base_model!r}, and not {excerpt(base_model)}")
        if optimizer and optimizer.type != "adamw":
            raise InputError(f"the optimizer {excerpt(optimizer.type)} is not served; use Adam")
