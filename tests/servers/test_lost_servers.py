"""Servers that stay broken: bounded restarts, going on without one, and saving when none is left."""

import asyncio
import logging
import sys
from unittest import mock

import pytest
from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.models.families import parse_architecture
from megatron_rl.preflight import preflight
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.network import free_port
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.served_model import ServedModel
from megatron_rl.servers.server_process import ServerLaunch
from megatron_rl.servers.supervisor import keep_running
from megatron_rl.tools.serve import serve_forever
from tests.helpers.ranks import train_here
from tests.helpers.support import metrics, wait_until, write_script


def scripted_server(tmp_path, answered, **settings):
    """Config changes for a server command that answers GETs of these paths, and hangs on any other."""
    (script := tmp_path / "server.py").write_text(f"""
import http.server, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0 if self.path in {answered} else 3600)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{{"tp_size": 1, "max_req_input_len": 64}}')

print("started", flush=True)
time.sleep(0 if {answered} else 3600)
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
""")
    return {"server": {"command": [sys.executable, script]} | settings}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("answered", "start_timeout"), [(["/ready"], 600), ([], 3)], ids=["in service", "starting"])
def test_serve_restarts_a_server_that_hangs_up_to_a_bound(answered, start_timeout, live_config, tmp_path):
    changes = scripted_server(tmp_path, answered, hang_seconds=0.5, max_restarts=1, start_timeout_seconds=start_timeout)
    config = preflight(live_config(changes), [], 1, read_data=False).config
    with pytest.raises(RunError, match="max_restarts"):
        serve_forever(config, 0, "127.0.0.1", free_port(), "node")
    assert (tmp_path / "run/logs/server-node-0.log").read_text().count("started") == 2


@pytest.mark.timeout(60)
def test_a_restart_that_cannot_begin_uses_one_restart(live_config, tmp_path):
    program = write_script(tmp_path / "server", 'rm "$0"')
    config = preflight(
        live_config({"server": {"command": [program], "max_restarts": 2}}), [], 1, read_data=False
    ).config
    launch, urls = (
        ServerLaunch(config, ServedModel(tmp_path), False, range(1), tmp_path / "log", host="::1", port=30000),
        [],
    )

    async def watch(process):
        urls.append(process.url)
        wait_until(lambda: not process.running)

    def mend(message):
        assert "check server.command" in message
        write_script(program, "true")

    with mock.patch.object(logging.getLogger("megatron_rl"), "warning", mend):
        asyncio.run(keep_running(launch, "", watch))
    assert urls == ["http://[::1]:30000"] * 2


@pytest.mark.timeout(60)
def test_a_server_out_of_restarts_is_left_out_until_none_is_left(live_config, tmp_path):
    changes = scripted_server(tmp_path, ["/ready", "/server_info"], max_restarts=0)
    config = preflight(live_config(changes), [], 1, read_data=False).config

    async def lose(fleet, server):
        server.state = "ready"
        server.fail("the test says so")
        return await fleet.result_of(asyncio.create_task(asyncio.wait([fleet.supervisors[0]])))

    async def scenario():
        launches = [
            ServerLaunch(config, ServedModel(tmp_path), False, range(1), tmp_path / f"{i}.log") for i in range(2)
        ]
        fleet = Fleet(config, launches, "", parse_architecture(TINY_CONFIG))
        try:
            await fleet.started()
            fleet.servers[1].state = "ready"
            assert await lose(fleet, fleet.servers[0])
            with pytest.raises(RunError, match="server 1 failed more than server.max_restarts"):
                await lose(fleet, fleet.servers[1])
        finally:
            await fleet.close()

    asyncio.run(scenario())


def test_the_step_is_saved_when_every_server_is_lost_before_its_sync(live_config, ranks, tmp_path):
    class LostAfterSampling(StandIn):
        async def handle(self, request):
            return web.Response(status=500) if self.served == 24 else await super().handle(request)

    async def scenario():
        server = LostAfterSampling()
        changes = {
            "rollout": {"servers": [await server.start()], "max_logprob_gap": 100.0},
            "sync": {"method": "folder"},
            "server": {"start_timeout_seconds": 3},
        }
        try:
            return await asyncio.to_thread(ranks(2).run, train_here, live_config(changes))
        finally:
            await server.runner.cleanup()

    assert ["every server is down" in message for message in asyncio.run(scenario())] == [True, True]
    assert metrics(tmp_path / "run", "step") == [1, 2] and (tmp_path / "run/checkpoints/step-000002").exists()
