"""Servers on other nodes in a rehearsal: `serve --rehearsal` there, and how the doctor finds and judges them."""

import dataclasses
import json
import os
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.server_environment import ADMIN_KEY_VARIABLE
from megatron_rl.tools.doctor.nodes import Node, inspect_node
from megatron_rl.tools.doctor.small_model import SERVER_SEED, rehearsal_config, small_model


def prepare_server_node(config: Config, on_gpu: bool, host: str, first_port: int) -> Config:
    """Checks this node, leaves a report for the doctor, and returns the config that serves the small model."""
    rehearsal, node = rehearsal_config(config), inspect_node(on_gpu)
    if node.problems:
        raise RunError("\n".join(f"{node.name}: {problem}" for problem in node.problems))
    folder = small_model(rehearsal, SERVER_SEED)
    report = _report_file(rehearsal, host, first_port)
    report.parent.mkdir(exist_ok=True)
    report.write_text(json.dumps(dataclasses.asdict(node)))
    return rehearsal.model_copy(update={"model": rehearsal.model.model_copy(update={"path": str(folder)})})


def reported_nodes(rehearsal: Config) -> list[Node]:
    """The nodes of the attached servers, where `serve --rehearsal` has left a report."""
    addresses = map(urlsplit, rehearsal.rollout.servers)
    files = (_report_file(rehearsal, address.hostname, address.port) for address in addresses)
    return [Node(**json.loads(file.read_text())) for file in files if file.exists()]


def await_servers(rehearsal: Config) -> dict[str, dict[str, Any]]:
    """Each attached server's /server_info. Asking for it changes nothing on a server that is in use."""
    deadline = time.monotonic() + rehearsal.server.start_timeout_seconds
    return {url: _server_info(url, deadline) for url in rehearsal.rollout.servers}


def serves_small_model(rehearsal: Config, server_info: dict[str, Any]) -> bool:
    return Path(server_info.get("model_path", "")).is_relative_to(Path(rehearsal.run.dir).resolve())


def _report_file(rehearsal: Config, host: str | None, port: int | None) -> Path:
    return Path(rehearsal.run.dir, "logs", f"node-{host}-{port}.json")


def _server_info(url: str, deadline: float) -> dict[str, Any]:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    key = os.environ.get(ADMIN_KEY_VARIABLE)
    request = urllib.request.Request(f"{url.rstrip('/')}/server_info")
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    while True:
        try:
            with without_proxy.open(request, timeout=30) as reply:
                return json.load(reply)
        except (OSError, ValueError) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403):
                raise RunError(f"{url} refuses the key; give both sides the same {ADMIN_KEY_VARIABLE}") from None
            if time.monotonic() > deadline:
                raise RunError(
                    f"{url} does not answer ({error}). Start it with `megatron-rl serve CONFIG --rehearsal --host "
                    "ADDRESS`, at an address that this node can reach, and check that no firewall blocks the port"
                ) from None
            time.sleep(1)
