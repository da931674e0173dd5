"""A weight sync into a real SGLang server, beside a bare broadcast of the same bytes."""

import asyncio
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_rl.benchmarks.harness import Bench
from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.benchmarks.tables import Table
from megatron_rl.benchmarks.update.shapes import QWEN3_06B, SMOLLM2_135M, random_trainer
from megatron_rl.config.schema import Config, TrainConfig
from megatron_rl.policy.trainer import Trainer
from megatron_rl.policy.weights.shards import Bucket
from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.network import LOOPBACK
from megatron_rl.runtime.workers import Worker

FINAL_NORM = "model.norm.weight"


def run(bench: Bench) -> Iterator[Table]:
    trainer = random_trainer(bench, bench.sized(TINY_CONFIG, SMOLLM2_135M, QWEN3_06B), TrainConfig())
    settings = {"path": str(trainer.model.folder), "dtype": bench.dtype}
    config = Config.model_validate({"run": {"dir": str(bench.scratch)}, "model": settings, "server": {"count": 1}})
    bucket_bytes = config.sync.bucket_bytes(bench.on_gpu)
    flat = torch.cat([bucket.flat.clone() for bucket in trainer.model.buckets(bucket_bytes)])
    title = f"sync: {flat.nbytes / 2**20:,.0f} MiB in buckets of {bucket_bytes / 2**20:g}"

    def gather() -> None:
        for _ in trainer.model.buckets(bucket_bytes, buffers=2):
            pass

    if not importlib.util.find_spec("sglang") or (bench.on_gpu and torch.cuda.device_count() < 2):
        rows = bench.measure({"copy of the same bytes": flat.clone, "gather and convert": gather})
        yield Table(title, rows, ["transfer and load need SGLang, and on CUDA a second GPU"])
    else:
        yield _against_server(bench, trainer, config, flat, title, gather)
    trainer.groups.close()


def _against_server(
    bench: Bench, trainer: Trainer, config: Config, flat: torch.Tensor, title: str, gather: Callable[[], None]
) -> Table:
    from megatron_rl.feeds.feed import FeedSetup
    from megatron_rl.feeds.live import LiveFeed
    from megatron_rl.servers.weight_client import WeightClient
    from megatron_rl.sync.broadcast import Broadcast
    from megatron_rl.sync.broadcast_group import BroadcastGroup, open_meeting

    (bench.scratch / "logs").mkdir()
    live = LiveFeed(FeedSetup(bench.world, config, trainer.model.folder))
    receiver = Worker(_BareReceiver, "the bare receiver")
    receiver.call(_BareReceiver.allocate, flat.nbytes, bench.on_gpu).result()
    meeting, _store = open_meeting(LOOPBACK, 2, config.sync.timeout_seconds)
    group = BroadcastGroup(meeting, 0, bench.world.device, config.sync.timeout_seconds)
    receiver.call(_BareReceiver.join_group, meeting.address, meeting.port, meeting.group_name(0)).result()
    live.connect(trainer)
    with torch.no_grad():  # the server must not already hold the right weights
        for parameter, *_ in trainer.model.weights.held:
            parameter *= 1.25
    live.publish(0)
    gap = live.fresh_gap()
    if not gap <= config.logprob_gap_limit:
        raise RunError(f"the server's logprobs differ by {gap:.1e} after a sync, so it is not timed")

    def bare(part: torch.Tensor = flat) -> None:
        sending = group.send(part)
        receiver.call(_BareReceiver.receive, part.nbytes).result()
        sending.result()

    sizes = [bucket.flat.nbytes for bucket in trainer.model.buckets(config.sync.bucket_bytes(bench.on_gpu))]
    spare = flat.clone()
    norm = next(b.tensors()[FINAL_NORM].clone() for b in trainer.model.buckets(2**20) if FINAL_NORM in b.shapes)

    def in_buckets() -> None:
        for part in flat.view(torch.uint8).split(sizes):
            bare(part)

    def requests_alone() -> None:
        transport = live.weights.transport
        assert isinstance(transport, Broadcast)
        transport.connect(transport.client.call(WeightClient.begin, 0, in_buckets=True).result().members)
        for _ in sizes:
            transport.wait_for(transport.start_round([Bucket(0, {FINAL_NORM: norm.shape}, norm, is_last=False)]))
        transport.finish()

    bare()
    contenders: dict[str, Callable[[], object]] = {
        "bare broadcast": bare,
        "whole sync": lambda: live.publish(0),
        "  gather and convert": gather,
        "  transfer in buckets": in_buckets,
        f"  SGLang's {len(sizes) + 4} requests, nearly empty": requests_alone,
        "  one copy, as SGLang's load makes": lambda: spare.copy_(flat),
    }
    rows = bench.measure(contenders)
    live.close()
    receiver.kill()
    _, whole, *parts = (row.median_seconds for row in rows.values())
    return Table(title, rows, [f"the whole less its parts: {whole - sum(parts):.2g} s"])


class _BareReceiver:
    """Joins the group as a server would, and receives into memory that it has already touched."""

    async def allocate(self, size: int, on_gpu: bool) -> None:
        self.buffer = torch.zeros(size, dtype=torch.uint8, device="cuda:1" if on_gpu else "cpu")

    async def join_group(self, address: str, port: int, name: str) -> None:
        store: dist.Store = dist.TCPStore(address, port, 2)
        for prefix in (name, f"{name}/", f"{self.buffer.device.type}/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if self.buffer.is_cuda else dist.ProcessGroupGloo
        self.group = await asyncio.to_thread(kind, store, 1, 2)

    async def receive(self, size: int) -> None:
        self.group.broadcast(self.buffer[:size], 0).wait()
        if self.buffer.is_cuda:
            torch.cuda.synchronize(self.buffer.device)
