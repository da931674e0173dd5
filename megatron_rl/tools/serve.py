"""`megatron-rl serve`: keeps this node's SGLang servers running for a job that attaches to them."""

import contextlib
import functools
import http.client
import logging
import os
import time
from concurrent import futures
from pathlib import Path
from typing import Literal

from megatron_rl.config.schema import Config
from megatron_rl.models.hub import download_model
from megatron_rl.planning.cluster import place_on_server_node
from megatron_rl.runtime import network
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.world import in_thread
from megatron_rl.servers.server_environment import ADMIN_KEY_VARIABLE
from megatron_rl.servers.server_log import explain_log
from megatron_rl.servers.server_process import ServerLaunch, ServerProcess
from megatron_rl.servers.server_python import require_server_program

log = logging.getLogger("megatron_rl")


def serve_forever(config: Config, gpus: int, host: str, first_port: int, name: str) -> None:
    """The servers end with this process, however it ends."""
    if not (admin_key := os.environ.get(ADMIN_KEY_VARIABLE)):
        raise InputError(f"set {ADMIN_KEY_VARIABLE} to a random secret, the same here and for the training job")
    if host not in ("localhost", address := network.resolve(host)) and network.is_loopback(address):
        log.warning(f"--host {host} is {address} on this node, which no other node can reach; give the node's address")
    require_server_program(config.server.command)
    folder, logs = download_model(config.model.path), Path(config.run.dir, "logs")
    logs.mkdir(parents=True, exist_ok=True)
    on_gpu = gpus > 0 and config.run.device != "cpu"
    launches = [
        ServerLaunch(config, folder, on_gpu, devices, logs / f"server-{name}-{i}.log", host=host, port=first_port + i)
        for i, devices in enumerate(place_on_server_node(config, gpus))
    ]
    log.info(f"starting servers at {host} from port {first_port}: {len(launches)}; logs are in {logs}")
    keepers = [in_thread(functools.partial(_keep_running, launch, admin_key)) for launch in launches]
    futures.wait(keepers)
    raise RunError(f"every server failed more than server.max_restarts times; {explain_log(launches[0].log_file)}")


def _keep_running(launch: ServerLaunch, admin_key: str) -> None:
    settings = launch.config.server
    for _ in range(settings.max_restarts + 1):
        server = ServerProcess(launch, admin_key)
        last_healthy = last_unready = time.monotonic()
        while (
            server.running
            and time.monotonic() - max(last_healthy, last_unready) < 2 * settings.hang_seconds
            and last_unready - last_healthy < settings.start_timeout_seconds
        ):
            time.sleep(min(settings.hang_seconds / 4, 5))
            if (health := _health(launch, settings.hang_seconds)) == "healthy":
                last_healthy = time.monotonic()
            elif health == "starting or paused":
                last_unready = time.monotonic()
        log.warning(f"{server.url} {'hangs' if server.running else 'ended'}; see {launch.log_file}")
        server.stop()


def _health(launch: ServerLaunch, seconds: float) -> Literal["healthy", "starting or paused", "stuck"]:
    def status(path: str) -> int:
        with contextlib.closing(http.client.HTTPConnection(launch.host, launch.port, timeout=seconds)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    try:
        ready = status("/ready") == 200
    except (OSError, http.client.HTTPException) as error:
        return "stuck" if isinstance(error, TimeoutError) else "starting or paused"
    # Asked of an unready server too: after one failed health check it stays unready until another one succeeds.
    with contextlib.suppress(OSError, http.client.HTTPException):
        if status("/health_generate") == 200:
            return "healthy"
    return "stuck" if ready else "starting or paused"
