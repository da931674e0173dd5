"""Small helpers shared by the tests."""

import contextlib
import functools
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

from tests.helpers.head_start import with_head_start

ROOT = Path(__file__).resolve().parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NULL_CUDA = ROOT / "tests/null_cuda/run.py"
needs_a_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
TIERS = {"quick": [], "slow": [pytest.mark.slow], "extended": [pytest.mark.extended]}


def cuda_wrapper(gpus=1, te=False):
    """What goes before a script that needs CUDA: nothing where there are cards, and otherwise the null runtime."""
    import torch

    if not torch.cuda.device_count():
        return [NULL_CUDA]
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs, or none")
    if te and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    return []


def tier_for(ranks):
    """Marks for a case. Eight ranks on two cores belong in the slow tier."""
    return [pytest.mark.slow] if ranks >= 8 else []


def extended(*values):
    """A case that is left to .ci/extended."""
    return pytest.param(*values, marks=pytest.mark.extended)


def first_then_extended(values, count=1):
    """Parameters of which every CI run takes only the first few."""
    return [*values[:count], *map(extended, values[count:])]


def torchrun(ranks, *program, options=()):
    from megatron_rl.runtime.network import free_port

    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *address,
        *options,
        *map(str, program),
    ]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_script(file, text):
    file.write_text(f"#!/usr/bin/env bash\n{text}\n")
    file.chmod(0o755)
    return file


def python_with_nccl(folder, version):
    """Stands for another environment's Python, and only answers the question about its CUDA libraries."""
    return write_script(folder / "python", f"echo '{json.dumps({'nccl': version, 'runtime_folder': None})}'")


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def metrics(run, name=None):
    rows = [row for row in read_lines(Path(run) / "metrics.jsonl") if row["step"] > 0]
    return [row[name] for row in rows] if name else rows


def logged_steps(run):
    file = Path(run) / "metrics.jsonl"
    return file.read_text().count('"train/loss"') if file.exists() else 0


def merged(base, extra):
    return base | {
        k: merged(base[k], v) if isinstance(base.get(k), dict) and isinstance(v, dict) else v for k, v in extra.items()
    }


def write_config(folder, *layers):
    config = {"run": {"dir": str(folder / "run"), "device": "cpu"}, "model": {"dtype": "float32"}}
    for layer in layers:
        config = merged(config, layer)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
    return folder / "config.yaml"


def weights(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_weights(first, second):
    one, other = weights(first), weights(second)
    assert one.keys() == other.keys() and one
    assert [name for name in one if not one[name].equal(other[name])] == []


def wait_until(condition, seconds=180, what="the condition", poll=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(poll)
    return result


def with_sglang_imported():
    from megatron_rl_patches import sglang_cpu

    sys.path.append(str(ROOT / "megatron_rl/servers/extensions"))  # a fork gets its PYTHONPATH too late
    sglang_cpu.install()
    sglang_cpu.fork_workers()
    importlib.import_module("sglang.srt.entrypoints.http_server")
    return sglang_cpu.main


def quick_servers():
    """Config changes under which real servers start in seconds. They are not the job's children then."""
    return {"server": {"command": list(with_head_start(f"{__name__}:with_sglang_imported"))}}


@contextlib.contextmanager
def running_sglang(folder, log, as_child=False):
    """Gives the URL of a real SGLang server for the model in `folder`. As a child, it does its own imports."""
    from megatron_rl.config.schema import Config
    from megatron_rl.servers.launch.process import ServerLaunch, ServerProcess
    from megatron_rl.servers.launch.served_model import ServedModel

    command = {} if as_child else quick_servers()
    config = Config.model_validate({"model": {"path": str(folder), "dtype": "float32"}} | command)
    server = ServerProcess(
        ServerLaunch(config, ServedModel(folder), False, range(1), log), os.environ["SGLANG_ADMIN_API_KEY"]
    )

    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ready():
        assert server.running, log.read_text()
        try:
            return without_proxy.open(f"{server.url}/ready", timeout=5).status == 200
        except OSError:
            return False

    try:
        wait_until(ready, 300, "SGLang's start", poll=0.5)
        yield server.url
    finally:
        server.stop()


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def writer_of(log, processes):
    """The oldest of the processes whose output goes to this file."""
    found = []
    for process in processes:
        with contextlib.suppress(OSError):
            found += [process] * (Path(f"/proc/{process.pid}/fd/1").readlink() == log)
    return min(found, key=lambda process: process.create_time())


class Launch:
    """`torchrun launch/train.py` as a user runs it. Remembers every process that it has seen below it."""

    def __init__(self, config, *overrides, ranks=1, options=(), through=()):
        self.log = Path(config).parent / f"launch-{time.monotonic_ns()}.log"
        with self.log.open("w") as log:
            command = torchrun(ranks, *through, ROOT / "launch/train.py", config, *overrides, options=options)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT)
        self.top, self.seen = psutil.Process(self.process.pid), set()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.output)

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self, containing=""):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.top.children(recursive=True):
                self.seen.add(process)
                with contextlib.suppress(psutil.Error):
                    found += [process] * (containing in " ".join(process.cmdline()))
        return found

    def workers(self):
        return sorted(self.top.children(), key=lambda process: int(process.environ()["RANK"]))

    def until(self, condition, seconds=300, poll=0.05):
        def reached():
            result = condition()
            assert result or self.process.poll() is None, "the job ended early"
            return result

        result = wait_until(reached, seconds, poll=poll)
        self.descendants()
        return result

    def finish(self, seconds=300):
        wait_until(lambda: (self.descendants(), self.process.poll() is not None)[1], seconds, "the job's end", poll=0.3)
        return self.process.returncode

    def assert_nothing_left(self):
        assert self.seen
        wait_until(lambda: not alive(self.seen), 30, f"the end of {alive(self.seen)}")

    def kill(self):
        self.descendants()
        for process in [self.top, *self.seen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def gated(tmp_path):
    """Config changes for a reward that holds the step up while the gate file exists."""
    gate = tmp_path / "gate"
    gate.touch()
    return gate, {
        "reward": {
            "fn": f"{ROOT}/tests/helpers/user_code.py:gated",
            "args": {"gate": str(gate)},
            "timeout_seconds": 300,
        }
    }


def in_own_process(function, **environment):
    """Returns what the function prints."""
    program = f"from {function.__module__} import {function.__name__} as run; run()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def traced(line):
    """What trace.py prints for "RECIPE RANKS RANK PROMPT_TOKENS RESPONSE_TOKENS GROUPS [OVERRIDE ...]"."""
    recipe, *arguments = shlex.split(line)
    command = [
        *with_head_start("tests.null_cuda.trace:with_torch_imported"),
        f"configs/recipes/{recipe}.yaml",
        *arguments,
    ]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=600, check=True).stdout
