"""Copies to the device, and collectives, that run while the host goes on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Arriving(NamedTuple):
    """The result of a collective that runs while the caller launches other work."""

    result: Tensor
    work: Any = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.result


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from any other may wait until the device has finished all earlier work."""
    values = torch.from_numpy(array)
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
