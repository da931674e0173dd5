"""Pickles CPU tensors as torch itself would. Importing Megatron swaps in a loader that SGLang refuses."""

import pickle
from typing import Any

from megatron_rl_patches import require_version

_MEGATRONS, _TORCHS = b"megatron.core.safe_globals\nsafe_load_from_bytes\n", b"torch.storage\n_load_from_bytes\n"


def dumps(value: Any) -> bytes:
    require_version("megatron-core")
    # Protocol 3 spells a global once, as plain text, and has no frame lengths to keep right.
    return pickle.dumps(value, protocol=3).replace(_MEGATRONS, _TORCHS, 1)
