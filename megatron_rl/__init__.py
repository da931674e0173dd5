"""RL training for language models on Megatron-Core and SGLang.

The names in `__all__` are the whole public Python interface; every submodule is private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_rl.api import Policy, Sample
    from megatron_rl.data.environment import Endpoint, Environment, Outcome, Problem, Response, ToolCall
    from megatron_rl.rewards.code.grading import score_code
    from megatron_rl.runtime.errors import InputError
    from megatron_rl.sandbox.sandbox import CommandResult, Sandbox, SandboxError

__all__ = [
    "CommandResult",
    "Endpoint",
    "Environment",
    "InputError",
    "Outcome",
    "Policy",
    "Problem",
    "Response",
    "Sample",
    "Sandbox",
    "SandboxError",
    "ToolCall",
    "score_code",
]
__version__ = "0.1.0"

# SGLang's servers run NCCL this way, and both sides of a weight sync must match. torch reads it on import.
os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")
os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # today's default, which Triton 3.9 warns about on every rank

_HOMES = {"InputError": "runtime.errors", "Policy": "api", "Sample": "api", "score_code": "rewards.code.grading"}
_HOMES |= dict.fromkeys(("CommandResult", "Sandbox", "SandboxError"), "sandbox.sandbox")


def __getattr__(name: str) -> Any:
    # Imported on demand, so that the command line and reward workers start without torch.
    if name not in __all__:
        raise AttributeError(f"module 'megatron_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megatron_rl.{_HOMES.get(name, 'data.environment')}"), name)
