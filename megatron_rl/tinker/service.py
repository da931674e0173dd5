"""The rollout process under the Tinker API, which answers clients where a job's plays episodes."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from megatron_rl.rollout.service import RolloutService
from megatron_rl.runtime import network
from megatron_rl.tinker.clients import Clients
from megatron_rl.tinker.commands import Command, Snapshot, Stop
from megatron_rl.tinker.datums import Limits
from megatron_rl.tinker.records import Records
from megatron_rl.tinker.routes import Routes
from megatron_rl.tinker.sampling import Sampling
from megatron_rl.tinker.turns import Turns

IDLE_SECONDS = 0.5  # after which the ranks look whether they should stop


class Setup(NamedTuple):
    key: str
    base_model: str
    fingerprint: str
    base: Snapshot
    serves_adapters: bool
    colocated: bool


class TinkerService(RolloutService):
    async def open(self, setup: Setup) -> None:
        config = self.config
        self.turns = Turns(self.fleet, setup.base, setup.colocated)
        limits = Limits(self.model.vocab_size, config.rollout.max_context_tokens or self.model.max_positions)
        records = Records(config.tinker.records_mib * 2**20)
        sampling = Sampling(self.fleet, self.turns, records, self.folder, limits, setup.serves_adapters)
        self.clients = Clients(config, setup.base_model, setup.fingerprint, sampling)
        self.runner = web.AppRunner(Routes(self.clients, setup.key).application(), access_log=None, shutdown_timeout=1)
        await self.runner.setup()
        await web.SockSite(self.runner, network.listen(config.tinker.host, config.tinker.port), backlog=4096).start()
        self.ending: asyncio.Task[None] | None = None

    async def next_command(self, outcome: object, is_stopping: bool) -> Command | None:
        """`outcome` is that of the last one. An exception stands for its failure."""
        self.turns.finish(outcome)
        self.clients.end_abandoned_sessions()
        if is_stopping and not self.ending:
            self.ending = asyncio.create_task(self._end_all_sessions())
        if self.ending and self.ending.done():
            self.ending.result()
            return Stop()
        return await self.turns.next(IDLE_SECONDS, with_sampling=not is_stopping)

    async def _end_all_sessions(self) -> None:
        await self.runner.cleanup()
        for model in self.clients.models.values():  # there may be little time, so what is queued gives way to the saves
            model.is_open = False
        for session in list(self.clients.sessions.values()):
            self.clients.end(session, saves=True)
        while self.clients.background:
            await asyncio.wait(self.clients.background)
