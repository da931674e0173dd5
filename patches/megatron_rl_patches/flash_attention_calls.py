"""Repeats a call of FlashAttention-4 on other tensors, without the Python that examines and plans it.

That Python takes several times as long as the allocations and launches that follow from it, and comes to the same ones
in every layer of a microbatch. So the first layer's are recorded.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_rl_patches import require_version

aten = torch.ops.aten
LAUNCHING_FUNCTIONS = ("_flash_attn_fwd", "_flash_attn_bwd", "_bwd_preprocess", "_bwd_postprocess_convert")
FACTORIES = {aten.empty: torch.empty, aten.empty_like: torch.empty, aten.zeros: torch.zeros}
KEPT_SHARE = 1 / 32  # scratch of up to this share of the largest tensor is not allocated again


def import_interface() -> ModuleType:
    require_version("flash-attn-4")
    return importlib.import_module("flash_attn.cute.interface")


class Allocation(NamedTuple):
    factory: Any
    shape: torch.Size
    dtype: torch.dtype


class Launch(NamedTuple):
    kernel: Callable[..., Any]
    arguments: list[Any]  # with None in place of each tensor
    tensors: list[tuple[int, int]]  # the place of each among the arguments, and its number


class Recording:
    """Tensors are numbered: first the inputs, and then the allocations."""

    def __init__(self, recorder: "_Recorder", results: list[int]) -> None:
        self.launches = recorder.launches
        self.results = results
        first = len(recorder.tensors) - len(recorder.allocations)
        largest = max(x.nbytes for x in recorder.tensors)
        self.allocations: list[Allocation | Tensor] = []
        for number, allocation in enumerate(recorder.allocations, first):
            tensor = recorder.tensors[number]
            is_scratch = allocation.factory is torch.empty and number not in results
            self.allocations.append(tensor if is_scratch and tensor.nbytes <= KEPT_SHARE * largest else allocation)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs must have the shapes, strides and alignment of those that were recorded."""
        device = inputs[0].device
        tensors = [x.detach() if x.requires_grad else x for x in inputs]
        for own in self.allocations:
            tensors.append(own.factory(own.shape, dtype=own.dtype, device=device) if type(own) is Allocation else own)  # type: ignore[arg-type]
        for kernel, template, places in self.launches:
            arguments = template.copy()
            for place, number in places:
                arguments[place] = tensors[number]
            kernel(*arguments)
        return [tensors[number] for number in self.results]


def record(
    interface: ModuleType, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Recording | None]:
    """Calls `function`. There is no recording if it did anything but allocate, and launch kernels compiled before."""
    recorder = _Recorder(inputs)
    with _watching_launches(interface, recorder), recorder:
        results = function(*inputs)
    numbers = [recorder.number_of(result) for result in results]
    return results, Recording(recorder, numbers) if recorder.is_complete else None


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(inputs)  # kept alive, so that no two share an address
        self.numbers = {_identity(x): number for number, x in enumerate(inputs)}
        self.allocations: list[Allocation] = []
        self.launches: list[Launch] = []
        self.is_complete = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if (factory := FACTORIES.get(operator.overloadpacket)) and result.is_contiguous():
            self.numbers[_identity(result)] = len(self.tensors)
            self.tensors.append(result)
            self.allocations.append(Allocation(factory, result.shape, result.dtype))
        elif not operator.is_view:
            self.is_complete = False
        return result

    def number_of(self, x: Tensor) -> int:
        number = self.numbers.get(_identity(x), -1)
        self.is_complete &= number >= 0
        return number

    def launched(self, kernel: Callable[..., Any], arguments: Sequence[Any]) -> None:
        tensors = [(place, self.number_of(x)) for place, x in enumerate(arguments) if isinstance(x, Tensor)]
        template = [None if isinstance(x, Tensor) else x for x in arguments]
        if any(isinstance(x, Tensor) for own in template if isinstance(own, tuple) for x in tree_leaves(own)):
            self.is_complete = False
        self.launches.append(Launch(kernel, template, tensors))


def _identity(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride()


class _WatchedCache:
    """Stands before one function's compiled kernels."""

    def __init__(self, cache: Any, recorder: _Recorder) -> None:
        self.cache = cache
        self.recorder = recorder

    def __contains__(self, form: Any) -> bool:
        return form in self.cache

    def __setitem__(self, form: Any, kernel: Any) -> None:
        self.cache[form] = kernel
        self.recorder.is_complete = False  # a new kernel may be launched without being looked up

    def __getitem__(self, form: Any) -> Callable[..., Any]:
        kernel = self.cache[form]

        def launch(*arguments: Any) -> Any:
            self.recorder.launched(kernel, arguments)
            return kernel(*arguments)

        return launch

    def get(self, form: Any) -> Callable[..., Any] | None:
        return self[form] if form in self else None  # noqa: SIM401


@contextmanager
def _watching_launches(interface: ModuleType, recorder: _Recorder) -> Iterator[None]:
    functions = [getattr(interface, name) for name in LAUNCHING_FUNCTIONS]
    for function in functions:
        function.compile_cache = _WatchedCache(function.compile_cache, recorder)
    try:
        yield
    finally:
        for function in functions:
            function.compile_cache = function.compile_cache.cache
