"""`megatron-rl bench update`."""

from megatron_rl.benchmarks.update.table import run

__all__ = ["run"]
