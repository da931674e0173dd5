"""Starts `megatron-rl tinker` on one rank, as a user would."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import tinker
import torch

from megatron_rl.benchmarks.harness import Bench
from megatron_rl.runtime import network
from megatron_rl.runtime.errors import RunError


@contextlib.contextmanager
def running_server(bench: Bench, model: Path, lora: dict[str, Any]) -> Iterator[tuple[Any, psutil.Process]]:
    """Gives a client of it, and its process."""
    run = {"dir": str(bench.scratch / "run"), "device": bench.world.device.type}
    config = bench.scratch / "config.yaml"
    config.write_text(json.dumps({"run": run, "model": {"path": str(model), "dtype": bench.dtype, "lora": lora}}))
    key = f"tml-{secrets.token_hex(16)}"
    port = network.free_port()
    command = [sys.executable, "-m", "megatron_rl.cli", "tinker", str(config), "--port", str(port)]
    variables = os.environ | {"TINKER_API_KEY": key, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    log = bench.scratch / "server.log"
    os.environ["TINKER_TELEMETRY"] = "0"
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
        try:
            while "TINKER_BASE_URL" not in log.read_text():
                if process.poll() is not None:
                    raise RunError(f"the Tinker server has ended: {log.read_text()[-1000:]}")
                time.sleep(0.5)
            with tinker.ServiceClient(base_url=f"http://{network.LOOPBACK}:{port}", api_key=key) as service:
                yield service, psutil.Process(process.pid)
        finally:
            process.terminate()
