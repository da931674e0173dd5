"""All the adapters on one rank: putting them into the model, their first values, and their sum with the weights."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.models import mapping
from megatron_rl.models.hf.peft_folder import Factors, read_factors
from megatron_rl.models.lora import Lora
from megatron_rl.models.mapping import Piece
from megatron_rl.models.merging import merged
from megatron_rl.policy.layers.adapter import Adapter, ExpertsAdapter, HeadAdapter, LinearAdapter
from megatron_rl.runtime.world import World


def starting_a(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """As PEFT draws it. Each matrix has a seed of its own, and so gets the same in every layout."""
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


class Adapters:
    def __init__(self, lora: Lora, sync: str) -> None:
        self.lora = lora
        self.are_served_merged = sync == "merged" or lora.why_not_served is not None
        self.layers: list[Adapter] = []
        self.layer_of: dict[str, Adapter] = {}  # by the name of each matrix

    def add_to(self, gpt: Any, first_layer: int, first_expert: int) -> None:
        """Freezes a chunk and adapts it. Call before DDP wraps it, which then keeps buffers only for what trains."""
        for name, shard in list(gpt.requires_grad_(False).named_parameters()):
            weight = mapping.locate(name, self.lora.model, first_layer, first_expert)
            if not weight.tensors.keys() & self.lora.shapes.keys():
                continue
            path, _, attribute = name.rpartition(".")
            group = parallel_state.get_tensor_model_parallel_group()
            layer: LinearAdapter | ExpertsAdapter | HeadAdapter
            if mapping.HEAD in weight.tensors:
                layer = HeadAdapter(weight, shard, weight.pieces(tuple(shard.shape), group.rank()), self.lora)
                layer.attach_to(gpt.get_submodule(path))
            elif weight.expert is None:
                layer = LinearAdapter(weight, shard, weight.pieces(tuple(shard.shape), group.rank()), self.lora)
                layer.attach_to(gpt.get_submodule(path), gpt.config, group)
            else:
                pieces = weight.pieces(tuple(shard.shape[1:]), parallel_state.get_expert_tensor_parallel_rank())
                layer = ExpertsAdapter(weight, shard, pieces, self.lora)
                layer.attach_to(gpt.get_submodule(path), attribute)
            layer.is_served_merged = self.are_served_merged
            self.layers.append(layer)
            self.layer_of |= dict.fromkeys(layer.places, layer)
        if gpt.pre_process and gpt.config.recompute_granularity == "full":
            # A recomputed layer gets no backward pass unless its input has a gradient.
            gpt.embedding.register_forward_hook(lambda _, __, output: output.detach().requires_grad_())

    def round_as_merged(self) -> None:
        """For a job that learns only from its running servers that they take no adapter."""
        for layer in self.layers:
            layer.is_served_merged = True

    def factors(self) -> Factors:
        return {name: layer.factors_of(name) for name, layer in self.layer_of.items()}

    def initialise(self, folder: str | None, seed: int) -> None:
        factors = self.factors()
        stored = read_factors(Path(folder), list(factors)) if folder else {}
        for name, (a, b) in factors.items():
            if folder:
                a.copy_(stored[name][0])
                b.copy_(stored[name][1])
            else:
                a.copy_(starting_a(name, a.shape, seed))

    def merged(self, piece: Piece, values: Tensor) -> Tensor:
        """A piece of a weight with its adapter added."""
        if piece.tensor not in self.layer_of or not self.layer_of[piece.tensor].is_on:
            return values
        layer = self.layer_of[piece.tensor]
        return merged(piece.tensor, values, *layer.factors_of(piece.tensor), layer.scale, *piece.origin)

    def gather(self, world: World, held: Factors | None = None) -> Factors:
        """Every rank calls this, and rank 0 gets all factors, on the CPU. `held` takes the place of this rank's own."""
        leads_dense = not parallel_state.get_data_parallel_rank(with_context_parallel=True)
        leads_dense &= not parallel_state.get_tensor_model_parallel_rank()
        leads_experts = not parallel_state.get_expert_data_parallel_rank()
        leads_experts &= not parallel_state.get_expert_tensor_parallel_rank()
        factors = {
            name: (a.to("cpu", copy=True), b.to("cpu", copy=True))
            for name, (a, b) in (self.factors() if held is None else held).items()
            if (leads_experts if isinstance(self.layer_of[name], ExpertsAdapter) else leads_dense)
        }
        if not world.is_leader:
            dist.send_object_list([factors], 0, world.control)
            return {}
        for rank in range(1, world.size):  # one at a time, since a gather pads every rank's part to the largest
            box: list[Factors] = [{}]
            dist.recv_object_list(box, rank, world.control)
            factors |= box[0]
        return factors

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        for layer in self.layers:
            layer.is_on = False
        try:
            yield
        finally:
            for layer in self.layers:
                layer.is_on = True
