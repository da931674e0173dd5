"""`megatron-rl bench head`."""

from megatron_rl.benchmarks.head.table import run

__all__ = ["run"]
