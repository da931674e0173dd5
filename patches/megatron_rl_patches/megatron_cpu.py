"""Runs unmodified Megatron-Core on CPU tensors over gloo. No arithmetic is replaced."""

import functools
import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from megatron_rl_patches import require_version


@functools.cache
def install() -> None:
    """Call before Megatron is imported."""
    require_version("megatron-core")
    import_without_gpu_extensions()
    for patch in (current_device, factories, tensor_methods, random_state, streams):
        patch()


def import_without_gpu_extensions() -> None:
    for name in ("transformer_engine", "apex", "fla", "flash_attn"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # torch.compile reads this when it decorates, so only Megatron's small fused functions stay eager.
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        for name in ("models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel", "dist_checkpointing"):
            importlib.import_module(f"megatron.core.{name}")
    importlib.import_module("megatron.core.jit").disable_jit_fuser()


def current_device() -> None:
    _replace(torch.cuda, current_device=lambda: torch.device("cpu"))


def factories() -> None:
    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return wrapper

    # Only Megatron's modules get this view of torch. Wrapping torch itself defeats `with torch.device("meta")`,
    # and transformers' from_pretrained then silently returns uninitialised RoPE frequencies.
    view = types.ModuleType("torch")
    _replace(view, **{name: on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")})
    _replace(view, __getattr__=functools.partial(getattr, torch))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            _replace(module, torch=view)


def tensor_methods() -> None:
    real_type = torch.Tensor.type

    def type_name(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.", 1)
        return result

    _replace(torch.Tensor, cuda=lambda self, *args, **kwargs: self, type=type_name)


def random_state() -> None:
    from megatron.core.tensor_parallel import random

    def get_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed, get_rng_state=get_state)
    _replace(
        random, _get_cuda_rng_state=get_state, _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state)
    )


class _InOrder:
    """Stands for a stream, an event and a stream context: CPU work is already in order."""

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __enter__ = __exit__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self) -> "_InOrder":
        return self


def streams() -> None:
    _replace(torch.cuda, Stream=_InOrder, current_stream=_InOrder, stream=_InOrder)
    _replace(torch.cuda, synchronize=lambda *args, **kwargs: None, is_current_stream_capturing=lambda: False)


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
