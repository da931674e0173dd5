"""Decides whether a step is the best so far, by the metric in `checkpoint.keep_best`."""

import logging
import math
from pathlib import Path
from typing import Any

from megatron_rl.checkpoints.checkpoint_folder import best_checkpoint, step_of
from megatron_rl.config.schema import CheckpointConfig

log = logging.getLogger("megatron_rl")


class BestStep:
    def __init__(self, settings: CheckpointConfig, root: Path) -> None:
        self.metric = settings.keep_best or ""
        self.sign = (
            -1 if (settings.best_is or ("lowest" if self.metric.endswith("loss") else "highest")) == "lowest" else 1
        )
        self.step = step_of(folder) if (folder := best_checkpoint(root)) else None

    def takes_the_lead(self, history: list[dict[str, Any]]) -> bool:
        """Whether the last row beats the step that is kept. Of equal steps, the earlier stays."""
        kept = next((row for row in history if row["step"] == self.step), {})
        if not history or not self._merit(history[-1]) > self._merit(kept):
            return False
        self.step = history[-1]["step"]
        log.info(f"step {self.step} has the best {self.metric} so far, and is kept as checkpoints/best")
        return True

    def _merit(self, row: dict[str, Any]) -> float:
        value = row.get(self.metric)
        return self.sign * value if value is not None and math.isfinite(value) else -math.inf
