"""Gives an export the form of the model's own folder, where that is not the plain form of the trainer and the sync.

In the plain form the language model's names begin with `model.`, each expert has its own tensors, and there is nothing
else. Weights never travel to a server in any other: SGLang takes fused experts and Qwen3.5's longer names without an
error, and for some families loads them wrongly or not at all.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_rl.models import fp8
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.buckets import in_buckets
from megatron_rl.models.hf.stored_tensors import StoredTensor, stored_tensors
from megatron_rl.models.hf.writer import EXPORT_BYTES, name_and_index, write_files

_PLAIN_PREFIX = "model."
_MULTIMODAL_PREFIX = "model.language_model."
FUSED_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # as transformers holds experts
_ONE_EXPERT = re.compile(r"(?P<module>.*\.mlp\.experts)\.\d+\.(?P<part>\w+)\.weight")
_FORM_FILE = "form.json"
_UNTRAINED_FOLDER = "untrained"

type Tensors = dict[str, Tensor]


def plain_name(name: str) -> str:
    return name.replace(_MULTIMODAL_PREFIX, _PLAIN_PREFIX, 1)


def folder_name(name: str, multimodal: bool) -> str:
    return name.replace(_PLAIN_PREFIX, _MULTIMODAL_PREFIX, 1) if multimodal else name


def stack_of(matrix: str) -> tuple[str, str] | None:
    """The module and the parameter in which transformers holds an expert's matrix."""
    if not (match := _ONE_EXPERT.fullmatch(matrix)):
        return None
    return match["module"], next(parameter for parameter, parts in FUSED_PARTS.items() if match["part"] in parts)


@dataclass
class FolderForm:
    model: Architecture
    fused_experts: bool  # whether each layer has one gate_up_proj and one down_proj, with a matrix for each expert
    untrained: list[StoredTensor]

    def exported(self, buckets: Iterable[Tensors], dtype: str, bucket_bytes: float) -> Iterator[Tensors]:
        """Turns the trainer's buckets into this form, and adds the tensors that it never held."""
        yield from self.converted(buckets)
        yield from self._untrained_buckets(dtype, bucket_bytes)

    def converted(self, buckets: Iterable[Tensors]) -> Iterator[Tensors]:
        """The buckets must have all of a layer's experts, or none."""
        if self.fused_experts:
            buckets = self._fused(buckets)
        for bucket in buckets:
            yield {folder_name(name, self.model.multimodal): tensor for name, tensor in bucket.items()}

    def quantization_config(self) -> dict[str, Any]:
        """For an export in FP8, in which the tensors that the trainer never held stay unquantised."""
        trained = [folder_name(name, self.model.multimodal) for name in fp8.unquantised_matrices(self.model)]
        return fp8.quantization_config(trained + [tensor.name for tensor in self.untrained if len(tensor.shape) > 1])

    def save(self, folder: Path, dtype: str) -> None:
        """Into a checkpoint, which can then be exported without the model's own folder."""
        if self.fused_experts:
            (folder / _FORM_FILE).write_text(json.dumps({"fused_experts": True}) + "\n")
        if self.untrained:
            untrained = folder / _UNTRAINED_FOLDER
            untrained.mkdir()
            name_and_index(untrained, write_files(untrained, self._untrained_buckets(dtype, EXPORT_BYTES)))

    @classmethod
    def load(cls, folder: Path, model: Architecture) -> "FolderForm":
        fused = (folder / _FORM_FILE).exists() and json.loads((folder / _FORM_FILE).read_bytes())["fused_experts"]
        untrained = stored_tensors(folder / _UNTRAINED_FOLDER) if (folder / _UNTRAINED_FOLDER).exists() else []
        return cls(model, fused, untrained)

    def _untrained_buckets(self, dtype: str, bucket_bytes: float) -> Iterator[Tensors]:
        """Bit for bit, except that FP8 takes the model's dtype, since an export's config says nothing of FP8."""

        def values(tensor: StoredTensor) -> Tensor:
            return tensor.read().to(getattr(torch, dtype)) if tensor.scales else tensor.read()

        return in_buckets(((tensor.name, values(tensor)) for tensor in self.untrained), bucket_bytes)

    def _fused(self, buckets: Iterable[Tensors]) -> Iterator[Tensors]:
        """Copies each expert into its stack at once, since a bucket's memory is reused. A full stack is passed on."""
        assert self.model.experts
        count = self.model.experts.count
        stacks: Tensors = {}
        filled: Counter[str] = Counter()
        for bucket in buckets:
            ready = {}
            for name, tensor in bucket.items():
                if not (stack := stack_of(name)):
                    ready[name] = tensor
                    continue
                *_, expert, part, _ = name.split(".")
                parts = FUSED_PARTS[stack[1]]
                name = ".".join(stack)
                if name not in stacks:
                    stacks[name] = torch.empty(count, len(parts), *tensor.shape, dtype=tensor.dtype)
                stacks[name][int(expert), parts.index(part)].copy_(tensor)
                filled[name] += 1
                if filled[name] == count * len(parts):
                    ready[name] = stacks.pop(name).flatten(1, 2)
            if ready:
                yield ready
