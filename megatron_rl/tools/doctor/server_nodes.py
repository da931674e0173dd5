"""Servers on other nodes in a rehearsal: `serve --rehearsal` there, and how the doctor finds and judges them."""

import asyncio
import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE
from megatron_rl.servers.outside_checks import wait_for_server_info
from megatron_rl.tools.doctor.nodes import Node, inspect_node
from megatron_rl.tools.doctor.small_model import SERVER_SEED, rehearsal_config, small_model


def prepare_server_node(config: Config, on_gpu: bool, host: str, first_port: int) -> Config:
    """Checks this node, leaves a report for the doctor, and returns the config that serves the small model."""
    rehearsal = rehearsal_config(config)
    node = inspect_node(on_gpu)
    if node.problems:
        raise RunError("\n".join(f"{node.name}: {problem}" for problem in node.problems))
    folder = small_model(rehearsal, SERVER_SEED)
    report = _report_file(rehearsal, host, first_port)
    report.parent.mkdir(exist_ok=True)
    report.write_text(json.dumps(dataclasses.asdict(node)))
    return rehearsal.changed({"model.path": str(folder), "model.overrides": {}})  # the folder has them already


def reported_nodes(rehearsal: Config) -> list[Node]:
    """The nodes of the attached servers, where `serve --rehearsal` has left a report."""
    addresses = map(urlsplit, rehearsal.rollout.servers)
    files = (_report_file(rehearsal, address.hostname, address.port) for address in addresses)
    return [Node(**json.loads(file.read_text())) for file in files if file.exists()]


def await_servers(rehearsal: Config) -> dict[str, dict[str, Any]]:
    """Each attached server's /server_info. Asking for it changes nothing on a server that is in use."""
    deadline = time.monotonic() + rehearsal.server.start_timeout_seconds
    key = os.environ.get(ADMIN_KEY_VARIABLE, "")
    return {url: asyncio.run(wait_for_server_info(url, key, deadline)) for url in rehearsal.rollout.servers}


def serves_small_model(rehearsal: Config, server_info: dict[str, Any]) -> bool:
    return Path(server_info.get("model_path", "")).is_relative_to(Path(rehearsal.run.dir).resolve())


def _report_file(rehearsal: Config, host: str | None, port: int | None) -> Path:
    return Path(rehearsal.run.dir, "logs", f"node-{host}-{port}.json")
