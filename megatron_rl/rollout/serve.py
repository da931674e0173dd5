"""`megatron-rl serve`: keeps this node's SGLang servers running for a job that attaches to them."""

import logging
import os
import time
from pathlib import Path

from megatron_rl.config.architecture import download_model
from megatron_rl.config.layout import place_servers
from megatron_rl.config.schema import Config
from megatron_rl.errors import InputError, RunError
from megatron_rl.rollout.server_process import ADMIN_KEY_VARIABLE, ServerLaunch, ServerProcess
from megatron_rl.workers import tail

log = logging.getLogger("megatron_rl")


def node_placement(config: Config, gpus: int) -> list[range]:
    """Every GPU of the node goes to servers."""
    apart = config.model_copy(update={"rollout": config.rollout.model_copy(update={"colocate": False})})
    return place_servers(apart, 0 if config.run.device == "cpu" else gpus, 0)[1]


def serve_forever(config: Config, gpus: int, host: str, first_port: int, name: str) -> None:
    """The servers end with this process, however it ends."""
    if not (admin_key := os.environ.get(ADMIN_KEY_VARIABLE)):
        raise InputError(f"set {ADMIN_KEY_VARIABLE} to a random secret, the same here and for the training job")
    folder, logs = download_model(config.model.path), Path(config.run.dir, "logs")
    logs.mkdir(parents=True, exist_ok=True)
    on_gpu = gpus > 0 and config.run.device != "cpu"
    launches = [
        ServerLaunch(config, folder, on_gpu, devices, logs / f"server-{name}-{i}.log", host=host, port=first_port + i)
        for i, devices in enumerate(node_placement(config, gpus))
    ]
    servers, restarts = [ServerProcess(launch, admin_key) for launch in launches], [0] * len(launches)
    log.info(f"starting {', '.join(server.url for server in servers)}; logs are in {logs}")
    while True:
        time.sleep(1)
        for index, launch in enumerate(launches):
            if not servers[index].running:
                servers[index].stop()
                restarts[index] += 1
                if restarts[index] > config.server.max_restarts:
                    raise RunError(
                        f"{servers[index].url} ended more than server.max_restarts times:\n{tail(launch.log_file)}"
                    )
                log.warning(f"{servers[index].url} ended, and starts again")
                servers[index] = ServerProcess(launch, admin_key)
