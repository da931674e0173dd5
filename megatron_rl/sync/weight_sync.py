"""Gives the servers new weights, and tries again if one of them fails meanwhile.

Every rank calls every method, and a failure is raised on all of them.
"""

from dataclasses import dataclass

from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RunError, while_the_trainer_is_sound
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.servers.pauses import Member, Pause
from megatron_rl.servers.weight_client import SyncInterrupted, WeightClient
from megatron_rl.sync.gpu_turns import GpuTurns
from megatron_rl.tracking.performance import timed

MAX_ATTEMPTS = 5


class Transport:
    """One way of moving weights to servers that are paused."""

    sends_buckets = False
    description = "the whole model"  # of what the latest sync sent

    def __init__(self, client: LeadersWorker[WeightClient]) -> None:
        self.client = client
        self.world = client.world

    def send(self, pause: Pause) -> int:
        """Returns the bytes that the servers' ranks have got, in all."""
        raise NotImplementedError

    def finish(self) -> None:
        """The servers go on generating."""
        self.client.ask(WeightClient.finish)

    def abandon(self) -> None:
        """Breaks off whatever a failed attempt has left under way."""
        self.client.ask(WeightClient.abandon)

    def disconnect(self) -> None:
        """Frees what it keeps between syncs, which the next one would set up again."""

    def close(self) -> None:
        self.client.ask(WeightClient.close)

    def advice(self, members: list[Member]) -> str:
        """What to add to the message when every attempt has failed."""
        return ""


@dataclass
class WeightSync:
    transport: Transport
    gpu_turns: GpuTurns | None = None  # where the servers are colocated

    def sync(self, version: int, only_stale: bool = False) -> dict[str, float]:
        """`version` is the number of steps that the weights have been trained for.

        With `only_stale`, the servers that have them already go on generating. Returns the metrics of the last attempt.
        """
        self.version = version
        self.members: list[Member] = []  # the servers that were up at the latest attempt
        with while_the_trainer_is_sound():
            for _ in range(MAX_ATTEMPTS):
                try:
                    return self._attempt(only_stale)
                except SyncInterrupted as error:
                    last_problem = str(error)
                if self.transport.world.is_leader:
                    log.warning(f"the weight sync was interrupted and starts again: {last_problem}")
                self.transport.abandon()
            advice = self.transport.advice(self.members)
            raise RunError(f"the weight sync failed {MAX_ATTEMPTS} times: {last_problem}{advice}")

    def _attempt(self, only_stale: bool) -> dict[str, float]:
        transport = self.transport
        metrics: dict[str, float] = {}
        with timed(metrics, "time/sync_pause"):
            if self.gpu_turns:
                self.gpu_turns.give_to_servers(keep_weights=True)
            pause = transport.client.ask(WeightClient.begin, self.version, transport.sends_buckets, only_stale)
            pause = transport.world.broadcast(pause)
        self.members = pause.members
        with timed(metrics, "time/sync_send"):
            metrics["perf/sync_bytes"] = transport.send(pause) if pause.members else 0
        with timed(metrics, "time/sync_resume"):
            if self.gpu_turns:
                self.gpu_turns.give_to_servers(keep_weights=False)
            transport.finish()
        return metrics
