"""Finds which parts of each checkpoint tensor this rank keeps, by watching the model's own loader read them.

The tensors that it is given have no values. Views of them are free, and any other operation counts as reading all that
its view spans, so a loader that is not understood only gets more than it needs. Reads yield a constant, which leaves
the model scrambled: only a sync that brings everything can make it right again.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

SCRAMBLED = 3  # no weight is usually this, as it may be 0 or 1

type Box = tuple[int, int, int, int]  # first row, end row, first column, end column. Later dimensions count as columns


class WrongPrecision(Exception):
    """No kind of sync could give this server the trainer's weights."""


@dataclass
class Source:
    name: str
    whole: Tensor  # on the meta device
    device: torch.device
    boxes: set[Box] = field(default_factory=set)


class Watched(Tensor):
    source: Source
    view_of_it: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, source: Source, view: Tensor) -> Any:
        layout: dict[str, Any] = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        watched = Tensor._make_wrapper_subclass(cls, view.shape, dtype=view.dtype, device=source.device, **layout)
        watched.source = source
        watched.view_of_it = view
        return watched

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:  # `to` may be a view or a copy
            return result
        if function.is_view:
            views = function(args[0].view_of_it, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Watched(args[0].source, view), views)
        if function is torch.ops.aten.copy_.default and isinstance(args[1], Watched):
            _require_same_precision(args[0], args[1])
        args, kwargs = tree_map_only(Watched, _read, (args, kwargs))
        return function(*args, **kwargs)


def survey(model: Any, tensors: list[Any], device: torch.device) -> tuple[dict[str, list[Box]], list[tuple[str, str]]]:
    """`tensors` has each one's name, shape and dtype. Also returns the attributes that loading has derived."""
    before = _plain_attributes(model)
    versions = {key: _version(tensor) for key, tensor in before.items()}
    sources = [
        Source(name, torch.empty(shape, dtype=getattr(torch, dtype), device="meta"), device)
        for name, shape, dtype in tensors
    ]
    model.load_weights((source.name, Watched(source, source.whole)) for source in sources)
    after = _plain_attributes(model)
    derived = [
        key for key, tensor in after.items() if tensor is not before.get(key) or _version(tensor) != versions[key]
    ]
    return {source.name: _outermost(source.boxes) for source in sources if source.boxes}, derived


def derived_checksums(model: Any, derived: list[tuple[str, str]]) -> dict[str, str]:
    """SGLang's own checksums cover only parameters and buffers."""
    checksums = {}
    for module, attribute in derived:
        values = getattr(model.get_submodule(module), attribute).double().flatten()
        checksums[f"{module}.{attribute}"] = repr((values.sum().item(), values.cumsum(0).sum().item()))
    return checksums


def _read(watched: Watched) -> Tensor:
    view = watched.view_of_it
    if view.numel():
        watched.source.boxes.add(_box_around(view, watched.source.whole))
    return torch.full(view.shape, SCRAMBLED, dtype=view.dtype, device=watched.source.device)


def _box_around(view: Tensor, whole: Tensor) -> Box:
    width = math.prod(whole.shape[1:])
    if view.itemsize != whole.itemsize:
        return 0, len(whole), 0, width
    row, column = divmod(int(view.storage_offset()), width)
    steps = [(size - 1, *divmod(stride, width)) for size, stride in zip(view.shape, view.stride())]
    last_row = row + sum(count * rows for count, rows, _ in steps)
    last_column = column + sum(count * columns for count, _, columns in steps)
    if last_column >= width:  # the view runs on across the ends of rows
        return row, last_row + last_column // width + 1, 0, width
    return row, last_row + 1, column, last_column + 1


def _outermost(boxes: set[Box]) -> list[Box]:
    def is_within(inner: Box, outer: Box) -> bool:
        return outer[0] <= inner[0] and inner[1] <= outer[1] and outer[2] <= inner[2] and inner[3] <= outer[3]

    return sorted(box for box in boxes if not any(is_within(box, other) for other in boxes - {box}))


def _require_same_precision(kept: Tensor, given: Watched) -> None:
    """SGLang would cast FP8 codes or plain values as they are, without their scales."""
    if (kept.itemsize == 1) != (given.itemsize == 1):
        raise WrongPrecision(f"the server keeps {given.source.name} in {kept.dtype}, and the job sends {given.dtype}")


def _plain_attributes(model: Any) -> dict[tuple[str, str], Tensor]:
    return {
        (name, attribute): value
        for name, module in model.named_modules()
        for attribute, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
