"""What a job listens on, and who may use it. 127.0.0.2 and up stand for the addresses of nodes."""

import asyncio
import json
import os
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest
import yaml

from megatron_rl.config.schema import Config
from megatron_rl.episodes.teacher import Teachers
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import read_architecture
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.network import free_port
from megatron_rl.runtime.world import World
from megatron_rl.servers.launch.job_servers import prepare_servers
from megatron_rl.servers.launch.process import MEETING_PORTS, ServerLaunch, ServerProcess, server_environment
from megatron_rl.servers.launch.served_model import ServedModel
from megatron_rl.tools.serve import serve_forever
from tests.helpers import support
from tests.helpers.ranks import world
from tests.helpers.stand_ins import Faulty
from tests.helpers.support import Launch, gated, quick_servers, wait_until, write_script

KEY = "a-key-that-must-not-show"
PEERS = "SGLANG_ZMQ_ALLOWED_PEERS"


def listening(processes):
    return {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}


def launch_of(tmp_path, host="127.0.0.1", on_gpu=False, **server):
    config = Config.model_validate({"model": {"path": "any"}, "server": server})
    return ServerLaunch(config, ServedModel(Path("any")), on_gpu, range(1), tmp_path / "server.log", host=host)


def reporting_server(tmp_path):
    """A command that leaves its arguments and environment in files named after its host."""
    report = f"{tmp_path}/$SGLANG_HOST_IP"
    script = f'printf "%s\\n" "$@" >{report}.words; env >{report}~; mv {report}~ {report}.env; exec sleep ${{LIFE:-60}}'
    return [str(write_script(tmp_path / "server", script))]


def report_of(tmp_path, host):
    file = tmp_path / f"{host}.env"
    wait_until(file.exists, 20)
    variables = dict(line.split("=", 1) for line in file.read_text().splitlines() if "=" in line)
    return file.with_suffix(".words").read_text().splitlines(), variables


def key_file_in(words):
    assert words.count("--config") == 1
    return Path(words[words.index("--config") + 1])


def test_the_key_of_a_server_off_loopback_is_in_a_private_file_beside_the_users_own_settings(tmp_path):
    (tmp_path / "own.yaml").write_text("stream-interval: 4")
    launch = launch_of(
        tmp_path, "127.0.0.2", command=reporting_server(tmp_path), args=["--config", f"{tmp_path}/own.yaml"]
    )
    server = ServerProcess(launch, KEY)
    try:
        words, _ = report_of(tmp_path, "127.0.0.2")
        file = key_file_in(words)
        assert yaml.safe_load(file.read_text()) == {"stream-interval": 4, "api-key": KEY}
        assert file.stat().st_mode & 0o777 == 0o600 and KEY not in " ".join(words)
    finally:
        server.stop()
    assert not file.exists()


@pytest.mark.parametrize("key", ["", "-like-a-flag"])
def test_a_key_that_would_not_guard_a_server_is_refused(key, tmp_path):
    with pytest.raises(InputError, match="SGLANG_ADMIN_API_KEY"):
        ServerProcess(launch_of(tmp_path, "127.0.0.2", command=["true"]), key).stop()


def test_the_key_file_goes_when_the_job_is_killed(tmp_path):
    server = ServerProcess(launch_of(tmp_path, "127.0.0.2", command=reporting_server(tmp_path)), KEY)
    try:
        file = key_file_in(report_of(tmp_path, "127.0.0.2")[0])
        server.guard.stdin.close()  # which is all that the guard sees of its parent's end
        wait_until(lambda: not file.exists() and not server.running, 20)
    finally:
        server.guard.stdin = None
        server.stop()


def test_a_gpu_server_on_one_node_meets_through_a_file_and_loopback(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    launch = launch_of(tmp_path, command=reporting_server(tmp_path))
    launch.on_gpu = True
    server = ServerProcess(launch, KEY)
    try:
        _, variables = report_of(tmp_path, "127.0.0.1")
    finally:
        server.stop()
    assert variables.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "").startswith("file:///")
    assert variables["GLOO_SOCKET_IFNAME"] == variables["NCCL_SOCKET_IFNAME"] == "lo"
    launch.has_remote_senders = True
    assert "NCCL_SOCKET_IFNAME" not in server_environment(launch, KEY)


def planned_environment(config):
    """Of this rank's server, where each rank is a node."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"),
        mock.patch.object(World, "node_address", lambda self: f"127.0.0.{2 + self.rank}"),
    ):
        config = preflight(config, [], world().size, read_data=False).config
        keeper = prepare_servers(world(), config, Path(config.model.path)).keeper
        keeper.close()
        return server_environment(keeper.launches[0], KEY)


def test_a_job_admits_only_a_servers_own_nodes_to_its_pickle_ports(live_config, ranks):
    for rank, variables in enumerate(
        ranks(2).run(planned_environment, live_config({"server": {"tensor": 2, "nodes": 2}}))
    ):
        assert set(variables.get(PEERS, "").split(",")) == {"127.0.0.2", "127.0.0.3"}
        assert variables["SGLANG_ZMQ_SOURCE_IP"] == f"127.0.0.{2 + rank}"


def nccl_interface(config):
    config = preflight(config, [], 1, read_data=False).config
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        prepare_servers(world(), config, Path(config.model.path))
        return os.environ.get("NCCL_SOCKET_IFNAME")


@pytest.mark.slow
@pytest.mark.cuda_path
@pytest.mark.parametrize(("servers", "interface"), [([], "lo"), (["http://127.0.0.2:1"], None)])
def test_nccl_stays_on_loopback_unless_it_must_reach_attached_servers(servers, interface, live_config, cuda_ranks):
    config = live_config({"run": {"device": "cuda"}, "model": {"dtype": "bfloat16"}, "rollout": {"servers": servers}})
    assert cuda_ranks(1).run(nccl_interface, config) == [interface]


def test_serve_finds_the_nodes_of_a_server_and_admits_no_node_with_another_key(live_config, tmp_path, monkeypatch):
    monkeypatch.setenv("LIFE", "0.5")
    monkeypatch.setenv(PEERS, "127.0.0.9")
    server = {"command": reporting_server(tmp_path), "tensor": 2, "nodes": 2, "max_restarts": 0, "hang_seconds": 0.4}
    config = preflight(live_config({"server": server}), [], 1, read_data=False).config
    port, endings = free_port("127.0.0.2", 1 + MEETING_PORTS), []

    def serve(host, node_rank):
        with pytest.raises(RunError, match="max_restarts") as ending:
            serve_forever(config, 0, host, port, host, node_rank, "127.0.0.2")
        endings.append(ending)

    first = threading.Thread(target=serve, args=("127.0.0.2", 0), daemon=True)
    first.start()
    wait_until(lambda: "127.0.0.2" in listening([psutil.Process()]) or not first.is_alive(), 20)
    with monkeypatch.context() as other_job:
        other_job.setenv("SGLANG_ADMIN_API_KEY", "another key")
        serve("127.0.0.4", 1)
    serve("127.0.0.3", 1)
    first.join(20)
    assert len(endings) == 3
    assert set(report_of(tmp_path, "127.0.0.2")[1][PEERS].split(",")) == {"127.0.0.2", "127.0.0.3", "127.0.0.9"}


def test_serve_names_a_node_that_never_calls(live_config):
    server = {"command": ["true"], "tensor": 2, "nodes": 2, "start_timeout_seconds": 0.1, "max_restarts": 0}
    config = preflight(live_config({"server": server}), [], 1, read_data=False).config
    with pytest.raises(RunError, match="--node-rank 1"):
        serve_forever(config, 0, "127.0.0.1", free_port(count=1 + MEETING_PORTS), "node")


def ask(url, path, body=None, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"{url}/{path}", body and json.dumps(body).encode(), headers)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""
    except OSError:
        return None, ""


@pytest.mark.slow
def test_a_real_server_off_loopback_generates_only_for_the_key_and_never_shows_it(model, tmp_path):
    config = Config.model_validate({"model": {"path": str(model()), "dtype": "float32"}} | quick_servers())
    launch = ServerLaunch(config, ServedModel(model()), False, range(1), tmp_path / "server.log", host="127.0.0.2")
    server, body = ServerProcess(launch, KEY), {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 2}}
    try:
        wait_until(lambda: ask(server.url, "ready")[0] == 200 or not server.running, 300, poll=0.5)
        assert [ask(server.url, "generate", body, key)[0] for key in (None, "another", KEY)] == [401, 401, 200]
        assert ask(server.url, "server_info")[0] == 401
        wait_until(lambda: not key_file_in(server.process.args).exists(), 10, "the key file's removal")
        _, info = ask(server.url, "server_info", key=KEY)
        assert json.loads(info)["watchdog_timeout"] >= 24 * 3600
        command_lines = [" ".join(p.cmdline()) for p in support.alive(psutil.Process().children(recursive=True))]
        assert KEY not in "".join([info, launch.log_file.read_text(), *command_lines])
    finally:
        server.stop()


@pytest.mark.extended
def test_a_job_of_one_node_listens_only_on_loopback(live_config, tmp_path, monkeypatch):
    def torchrun(ranks, *program, options):
        return [sys.executable, "-m", "megatron_rl.tools.torchrun", f"--nproc-per-node={ranks}", *map(str, program)]

    monkeypatch.setattr(support, "torchrun", torchrun)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    gate, changes = gated(tmp_path)
    with Launch(live_config(changes, {"server": {"tensor": 2}, "run": {"steps": 1}}), ranks=2) as job:
        job.until((tmp_path / "gate.reached").exists)
        assert listening([job.top]) == listening(job.descendants()) == {"127.0.0.1"}
        gate.unlink()
        assert job.finish() == 0


@pytest.mark.parametrize(
    ("options", "address"),
    [(["--nnodes=1"], "127.0.0.1"), (["--standalone"], "127.0.0.1"), (["--nnodes=2"], "127.0.0.2")],
    ids=["one node", "standalone", "two nodes"],
)
def test_torchruns_store_listens_on_one_address(options, address):
    from torch.distributed import run

    from megatron_rl.tools.torchrun import open_store

    arguments = run.parse_args([*options, "--master-addr=127.0.0.2", f"--master-port={free_port()}", "train.py"])
    store = open_store(arguments)
    config, *_ = run.config_from_args(arguments)
    assert (config.rdzv_backend, config.rdzv_endpoint) == ("static", f"{address}:{store.port}")
    listeners = [c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert [listener.ip for listener in listeners if listener.port == store.port] == [address]


def test_a_teacher_at_a_url_is_sent_its_own_key_and_no_other(live_config, model, monkeypatch):
    class Guarded(Faulty):
        async def handle(self, request):
            offered.add(request.headers.get("Authorization"))
            return await super().handle(request)

    async def scenario():
        stand_in = Guarded()
        stand_in.info, url = {"model_path": str(model())}, await stand_in.start()
        config = live_config({"algorithm": {"distillation": {"coef": 1.0, "teacher": url}}})
        (teacher,) = Teachers(preflight(config, [], 1).config, {}, KEY, read_architecture(model())).all
        try:
            await teacher.start()
        finally:
            await teacher.fleet.close()
            await stand_in.runner.cleanup()

    offered = set()
    monkeypatch.setenv("MEGATRON_RL_TEACHER_KEY", "the-teachers")
    asyncio.run(scenario())
    assert offered == {"Bearer the-teachers"} and "MEGATRON_RL_TEACHER_KEY" not in os.environ
