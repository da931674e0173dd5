"""Weights on their way from a CUDA trainer to SGLang: by IPC, by NCCL, and in the whole job by a folder."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from megatron_rl import Policy
from megatron_rl.config.schema import Config
from megatron_rl.feeds.live import choose_transport
from megatron_rl.policy.residency import Residency
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.network import free_port
from megatron_rl.runtime.workers import Remote, Worker
from megatron_rl.servers.launch.job_servers import JobServers
from megatron_rl.servers.launch.process import ServerLaunch, reported_nccl
from megatron_rl.servers.launch.served_model import ServedModel
from megatron_rl.servers.weight_client import WeightClient
from megatron_rl.sync.gpu_turns import GpuTurns
from megatron_rl.sync.weight_sync import WeightSync
from tests.helpers.ranks import world
from tests.helpers.sglang_receiver import Receiver
from tests.helpers.support import ROOT, Launch, cuda_wrapper, metrics, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cuda_path,
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang"),
]


@functools.cache
def receiver():
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        return Worker(Receiver, "the receiver") if world().is_leader else None


def sync_twice(folder, colocated, device, split, method):
    """Returns the names that did not arrive bit for bit, and the bytes that the syncs have leaked."""
    config = Config.model_validate({"model": {"path": str(folder)}, "sync": {"bucket_mib": 0.02, "method": method}})
    if server := receiver():
        server.call(Receiver.move_to, device, colocated).result(200)
    policy = Policy(folder, device="cuda", parallel={split: world().size})
    remote, residency = LeadersWorker(world(), server), Residency(policy._trainer)
    client = LeadersWorker(world(), server and Remote.here(WeightClient(config, "", server)))
    transport = choose_transport(policy._trainer.model, config, client, 0, JobServers([], colocated, ""))
    before = torch.cuda.memory_allocated()
    sender = WeightSync(transport, GpuTurns(residency, remote) if colocated else None)
    sender.sync(1)
    sender.sync(2)
    assert transport.description == ("shards" if method == "sharded" else "the whole model")
    residency.onload()
    transport.close()
    leaked = torch.cuda.memory_allocated() - before
    policy.close()
    if not server:
        return [], leaked
    got = server.call(Receiver.take_received).result(60)
    return [name for name, value in weights(folder).items() if not value.equal(torch.from_numpy(got[name]))], leaked


WAYS = [("tensor", "sharded"), ("pipeline", "sharded"), ("tensor", "broadcast"), ("pipeline", "broadcast")]


@pytest.mark.parametrize(("split", "method"), WAYS)
def test_a_colocated_server_maps_the_weights_on_its_own_gpu(split, method, model, cuda_ranks):
    size = 1 if torch.cuda.device_count() == 1 else 2
    assert cuda_ranks(size).run(sync_twice, model("qwen3"), True, size - 1, split, method) == [([], 0)] * size


@pytest.mark.parametrize(("split", "method"), WAYS)
def test_a_server_on_another_gpu_gets_the_weights_by_nccl(split, method, model, cuda_ranks):
    cuda_wrapper(gpus=3)
    assert cuda_ranks(2).run(sync_twice, model("qwen3"), False, 2, split, method) == [([], 0)] * 2


def as_sglang_reads(folder, names):
    config = Config.model_validate({"model": {"path": str(folder)}})
    flags = ServerLaunch(config, ServedModel(folder), True, range(2, 4), Path(os.devnull), colocated=True).command(
        30000
    )[3:]
    return receiver() and receiver().call(Receiver.parse, flags, names).result(200)


def test_sglang_takes_the_flags_of_a_colocated_server(model, cuda_ranks):
    expected = {"device": "cuda", "tp_size": 2, "base_gpu_id": 2, "mem_fraction_static": 0.6}
    expected |= {"enable_memory_saver": True, "skip_tokenizer_init": True}
    read = cuda_ranks(2).run(as_sglang_reads, model("qwen3"), [*expected, "weight_version"])[0]
    assert read.items() >= expected.items() and reported_nccl(read).startswith("2.")


@pytest.mark.extended
@pytest.mark.alone
def test_the_quickstart_trains_on_cuda_against_a_real_server(tmp_path):
    config, port = tmp_path / "config.yaml", free_port()
    config.write_text(f"extends: {ROOT}/configs/quickstart.yaml\nrun: {{dir: {tmp_path}/run, steps: 2}}")
    serve = [sys.executable, "-m", "megatron_rl.cli", "serve", config, "--port", str(port)]
    attached = ["run.device=cuda", "sync.method=folder", f"rollout.servers=[http://127.0.0.1:{port}]"]
    brief = ["eval.max_prompts=4", "checkpoint.every=null"]
    with subprocess.Popen(serve) as server:
        try:
            with Launch(config, *attached, *brief, through=cuda_wrapper()) as job:
                assert job.finish(550) == 0
                assert "back end: cuda" in job.output and "Triton head" in job.output
        finally:
            server.kill()
    gaps = metrics(tmp_path / "run", "rollout/logprob_gap")
    assert len(gaps) == 2 and max(gaps) < 1e-3
    assert min(metrics(tmp_path / "run", "train/grad_norm")) > 0  # so the second gap is that of new weights
