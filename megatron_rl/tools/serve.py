"""`megatron-rl serve`: keeps this node's SGLang servers running for a job that attaches to them."""

import asyncio
import functools
import logging
import os
from pathlib import Path

from megatron_rl.config.schema import Config
from megatron_rl.models.hub import download_model
from megatron_rl.models.overrides import folder_with_overrides
from megatron_rl.planning.cluster import place_on_server_node
from megatron_rl.runtime import network
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.outside_checks import watch_from_outside
from megatron_rl.servers.served_model import ServedModel, served_model
from megatron_rl.servers.server_environment import ADMIN_KEY_VARIABLE
from megatron_rl.servers.server_log import explain_log
from megatron_rl.servers.server_process import ServerLaunch
from megatron_rl.servers.server_python import require_server_program
from megatron_rl.servers.supervisor import keep_running

log = logging.getLogger("megatron_rl")


def model_to_serve(config: Config, on_gpu: bool) -> ServedModel:
    run_folder = Path(config.run.dir)
    folder = folder_with_overrides(download_model(config.model.path), config.model.overrides, run_folder)
    return served_model(folder, run_folder, on_gpu)


def serve_forever(config: Config, gpus: int, host: str, first_port: int, name: str) -> None:
    """The servers end with this process, however it ends."""
    if not (admin_key := os.environ.get(ADMIN_KEY_VARIABLE)):
        raise InputError(f"set {ADMIN_KEY_VARIABLE} to a random secret, the same here and for the training job")
    if host not in ("localhost", address := network.resolve(host)) and network.is_loopback(address):
        log.warning(f"--host {host} is {address} on this node, which no other node can reach; give the node's address")
    require_server_program(config.server.command)
    logs = Path(config.run.dir, "logs")
    logs.mkdir(parents=True, exist_ok=True)
    on_gpu = gpus > 0 and config.run.device != "cpu"
    model = model_to_serve(config, on_gpu)
    launches = [
        ServerLaunch(config, model, on_gpu, devices, logs / f"server-{name}-{i}.log", host=host, port=first_port + i)
        for i, devices in enumerate(place_on_server_node(config, gpus))
    ]
    log.info(f"starting servers at {host} from port {first_port}: {len(launches)}; logs are in {logs}")
    asyncio.run(_keep_all_running(launches, admin_key))
    raise RunError(f"every server failed more than server.max_restarts times; {explain_log(launches[0].log_file)}")


async def _keep_all_running(launches: list[ServerLaunch], admin_key: str) -> None:
    watches = [functools.partial(watch_from_outside, launch, admin_key) for launch in launches]
    await asyncio.gather(*(keep_running(launch, admin_key, watch) for launch, watch in zip(launches, watches)))
