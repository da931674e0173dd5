"""Throughput, memory and profiler traces."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megatron_rl.policy.trainer import Trainer

# NVIDIA's dense bfloat16 peaks, in FLOPs a second. The first name that matches counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12, "H200": 989e12}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")


def peak_flops(device: torch.device) -> float | None:
    return next((peak for name, peak in PEAK_FLOPS.items() if name in device_name(device)), None)


def update_performance(trainer: Trainer, seconds: float) -> dict[str, float]:
    """Every rank calls this. It covers the trainer's latest update."""
    world = trainer.world
    work = trainer.packer.work
    flops, tokens, unshared = trainer.groups.sum_over_replicas(work.flops, work.tokens, work.tokens_unshared)
    metrics = {"perf/tflops": flops / seconds / 1e12, "perf/shared_token_fraction": 1 - tokens / max(unshared, 1)}
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if world.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        if peak := peak_flops(world.device):
            metrics["perf/mfu"] = flops / seconds / (peak * world.size)
    return metrics | {"perf/peak_memory_gib": world.maximum(peak_bytes) / 2**30}


@contextmanager
def timed(times: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        times[name] = time.perf_counter() - started


@contextmanager
def trace(file: Path) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    file.parent.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(file))
