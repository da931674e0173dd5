"""A sync's recovery under NCCL's rules: unlike under gloo, no rank is freed by another's abort, or leaves alone."""

import asyncio
import contextlib
import os
import threading
import time
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.config.schema import Config
from megatron_rl.models.families import parse_architecture
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.network import LOOPBACK
from megatron_rl.runtime.workers import Remote
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.pauses import Pauses
from megatron_rl.servers.weight_client import WeightClient
from megatron_rl.sync.broadcast import Broadcast
from megatron_rl.sync.broadcast_group import SenderGroup, open_meeting
from megatron_rl.sync.weight_sync import WeightSync
from tests.helpers.ranks import world
from tests.helpers.support import extended, wait_until

TIMEOUT_SECONDS = 10


class Node:
    """The NCCL groups of one node, which the sender shares with the servers."""

    def __init__(self):
        self.staying, self.held_up, self.is_broken = defaultdict(set), [], False

    def leave(self, name, who):
        self.staying[name].discard(who)
        try:
            wait_until(lambda: not self.staying[name], TIMEOUT_SECONDS / 2, poll=0.01)
        except AssertionError:
            self.held_up.append(str(who))

    def end(self, who):
        for staying in list(self.staying.values()):
            staying.discard(who)

    def join_as_sender(self, name):
        self.staying[name].add("the sender")
        work = SimpleNamespace(wait=lambda: None)
        return SimpleNamespace(broadcast=lambda *_: work, abort=lambda: self.leave(name, "the sender"))


class NcclServer(StandIn):
    def __init__(self, node):
        super().__init__()
        self.node, self.restarts = node, 0
        self.dies_in_a_broadcast = self.is_dead = self.is_stuck = self.answers_early = False

    def restart(self):
        self.node.end(self)
        self.is_stuck = self.node.is_broken = False
        self.restarts += 1

    async def handle(self, request):
        is_broadcast = request.path == "/update_weights_from_distributed"
        if is_broadcast and self.dies_in_a_broadcast:
            self.is_dead = self.node.is_broken = True
            self.node.end(self)
        if self.is_dead:
            return web.Response(status=500)
        if is_broadcast:
            await asyncio.sleep(0.05)
            self.is_stuck = self.node.is_broken
        if self.is_stuck and not (is_broadcast and self.answers_early):
            await asyncio.sleep(3600)
        if request.path.endswith("_weights_update_group"):
            name = (await request.json())["group_name"]
            if request.path.startswith("/init"):
                self.node.staying[name].add(self)
            elif self in self.node.staying[name]:
                await asyncio.to_thread(self.node.leave, name, self)
        return await super().handle(request)


@contextlib.contextmanager
def synced_fleet(folder):
    """A real sync of one bucket to two stand-ins. A stuck one is restarted once the job has given it up."""
    node, loop = Node(), asyncio.new_event_loop()
    stand_ins = [NcclServer(node), NcclServer(node)]
    settings = {"run": {"dir": str(folder)}, "model": {"path": "any"}, "sync": {"timeout_seconds": TIMEOUT_SECONDS}}
    config = Config.model_validate(settings)
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def start():
        fleet = Fleet(config, [await each.start() for each in stand_ins], "", parse_architecture(TINY_CONFIG))
        await fleet.started()
        return fleet, Pauses(fleet)

    async def restart_the_stuck():
        while True:
            for stand_in, server in zip(stand_ins, fleet.servers):
                if stand_in.is_stuck and server.state == "down":
                    stand_in.restart()
            await asyncio.sleep(0.01)

    def join(group, meeting, name, timeout):
        group.backend = node.join_as_sender(name)

    fleet, pauses = asyncio.run_coroutine_threadsafe(start(), loop).result()
    restarting = asyncio.run_coroutine_threadsafe(restart_the_stuck(), loop)
    client = LeadersWorker(world(), Remote.here(WeightClient(config, "", Remote.here(pauses, loop))))
    plan = [[SimpleNamespace(owner=0, shapes={"weight": (4,)}, flat=torch.zeros(4), is_last=True)]]
    weights = SimpleNamespace(planner=SimpleNamespace(for_sync=lambda *_: plan, nbytes=16))
    transport = Broadcast(
        client, SimpleNamespace(served=weights, served_rounds=lambda plan, buffers: plan), config.sync
    )
    transport.on_gpu = True
    sync = WeightSync(transport)
    try:
        with mock.patch.object(SenderGroup, "_join", join):
            sync.sync(0)
            yield SimpleNamespace(sync=sync, node=node, stand_ins=stand_ins, servers=fleet.servers, loop=loop)
    finally:
        restarting.cancel()
        client.ask(WeightClient.close)
        for ending in (fleet.close(), *(each.runner.cleanup() for each in stand_ins)):
            asyncio.run_coroutine_threadsafe(ending, loop).result()
        loop.call_soon_threadsafe(loop.stop)


def lose_a_server_in_a_broadcast(folder, answers_early):
    with synced_fleet(folder) as job:
        victim, survivor = job.stand_ins
        victim.dies_in_a_broadcast, survivor.answers_early = True, answers_early
        began = time.monotonic()
        job.sync.sync(1)
        return time.monotonic() - began, job.node.held_up, survivor.restarts, job.servers[1].version


@pytest.mark.slow
@pytest.mark.parametrize("answers_early", [False, extended(True)], ids=["it is silent", "only its GPU waits"])
def test_a_server_that_is_stuck_in_a_broken_broadcast_is_restarted_promptly(answers_early, ranks, tmp_path):
    ((seconds, held_up, restarts, version),) = ranks(1).run(lose_a_server_in_a_broadcast, tmp_path, answers_early)
    assert seconds < TIMEOUT_SECONDS
    assert (held_up, restarts, version) == ([], 1, 1)


def doubt_a_server_that_keeps_running(folder, returns_first):
    with synced_fleet(folder) as job:
        doubted = job.servers[0]
        if returns_first:
            job.loop.call_soon_threadsafe(doubted.fail, "one reply was wrong")
            wait_until(lambda: doubted.state == "stale")
            job.sync.sync(0, only_stale=True)
        else:
            doubted.client.server_info = mock.AsyncMock(side_effect=asyncio.Event().wait)  # which keeps it down
            job.loop.call_soon_threadsafe(doubted.fail, "one reply was wrong")
        job.sync.sync(1)
        groups_left = [name for name, staying in job.node.staying.items() if staying]
        return job.node.held_up, len(groups_left), job.servers[1].version


@pytest.mark.parametrize("returns_first", [True, False], ids=["it returns", "it stays down"])
def test_all_members_leave_a_group_together(returns_first, ranks, tmp_path):
    assert ranks(1).run(doubt_a_server_that_keeps_running, tmp_path, returns_first) == [([], 1, 1)]


def end_the_job(folder):
    with synced_fleet(folder) as job:
        job.sync.transport.close()
        return job.node.held_up, [name for name, staying in job.node.staying.items() if staying]


def test_attached_servers_leave_their_groups_when_the_job_ends(ranks, tmp_path):
    assert ranks(1).run(end_the_job, tmp_path) == [([], [])]


def send_over_a_failing_network():
    """Returns the error, and then the result of a collective of the trainer's own."""
    meeting, _store = open_meeting(LOOPBACK, 1, 30)
    earlier = dict(os.environ)
    group = SenderGroup(meeting, 0, world().device, 30)
    flat = torch.ones(4, device=world().device)
    group.send(flat).result()
    assert dict(os.environ) == earlier  # the trainer's own groups keep their watchdog
    with mock.patch.dict(os.environ, NULL_CUDA_NETWORK_FAILS="1"):
        error = group.send(flat).exception()
        time.sleep(0.5)  # for a watchdog to notice
    group.close()
    torch.distributed.all_reduce(flat)
    return str(error), flat.tolist()


@pytest.mark.slow
@pytest.mark.cuda_path
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="only the null runtime's network fails on request")
def test_a_network_error_fails_the_broadcast_and_not_the_trainer(cuda_ranks):
    ((error, values),) = cuda_ranks(1).run(send_over_a_failing_network)
    assert "NCCL" in error and values == [1, 1, 1, 1]
