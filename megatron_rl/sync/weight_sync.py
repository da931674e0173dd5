"""Gives the servers the trainer's weights, and tries again if one of them fails meanwhile."""

import logging

from megatron_rl.runtime.errors import RolloutFailed, RunError
from megatron_rl.servers.weight_receiver import Member, SyncInterrupted, WeightReceiver
from megatron_rl.sync.gpu_turns import GpuTurns
from megatron_rl.sync.transports import Transport

log = logging.getLogger("megatron_rl")
MAX_ATTEMPTS = 5


class WeightSync:
    """Every rank calls every method. Servers stay paused until an attempt succeeds, so none mixes two versions."""

    def __init__(self, transport: Transport, gpu_turns: GpuTurns) -> None:
        self.transport = transport
        self.gpu_turns = gpu_turns
        self.world = transport.world
        self.receiver = transport.receiver
        self.version = 0
        self.members: list[Member] = []  # the servers that were up at the latest attempt

    def sync(self, version: int, only_stale: bool = False) -> None:
        """`version` is the number of steps that the weights have been trained for."""
        self.version = version
        try:
            self._until_it_succeeds(only_stale)
        except RunError as error:  # the trainer is sound, so the last step can still be saved
            raise RolloutFailed(str(error)) from None

    def sync_again(self) -> None:
        """To the servers that lack the weights. The others go on generating."""
        self.sync(self.version, only_stale=True)

    def close(self) -> None:
        self.transport.close()

    def _until_it_succeeds(self, only_stale: bool) -> None:
        for _ in range(MAX_ATTEMPTS):
            try:
                return self._attempt(only_stale)
            except SyncInterrupted as error:
                last_problem = str(error)
            if self.world.is_leader:
                log.warning(f"the weight sync was interrupted and starts again: {last_problem}")
            self.transport.abandon()
        advice = self.transport.advice(self.members)
        raise RunError(f"the weight sync failed {MAX_ATTEMPTS} times: {last_problem}{advice}")

    def _attempt(self, only_stale: bool) -> None:
        self.gpu_turns.give_to_servers(keep_weights=True)
        members = self.receiver.ask(WeightReceiver.begin, self.transport.needs_update_session, only_stale)
        self.members = self.world.broadcast(members)
        if self.members:
            self.transport.send(self.members, self.version)
        self.gpu_turns.give_to_servers(keep_weights=False)
        self.transport.finish(self.version)
