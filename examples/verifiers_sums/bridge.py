"""An agent that hands its episode to another interpreter, since verifiers and SGLang pin different packages."""

import os
import subprocess
from pathlib import Path

from megatron_rl import Endpoint, Problem


def play(problem: Problem, endpoint: Endpoint, python: str, taskset: str = "sums_taskset") -> float:
    command = [python, str(Path(__file__).with_name("play.py")), taskset, str(problem.row["index"])]
    variables = os.environ | {"OPENAI_BASE_URL": endpoint.base_url, "OPENAI_API_KEY": endpoint.api_key}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return float(done.stdout.split()[-1])
