"""How a model and its servers are laid over ranks and GPUs."""

import math
from collections import Counter
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from megatron_rl.config.schema import Config, KernelName, ParallelConfig, Recompute, TrainConfig
from megatron_rl.config.server_flags import MEETING_FLAGS, flag_value
from megatron_rl.models.architecture import Architecture, Layer
from megatron_rl.models.attention_kinds import Attention
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.runtime.errors import InputError, counted
from megatron_rl.runtime.rounding import divide_up, round_up

COLOCATED_MEMORY_FRACTION = 0.6  # of a card, for a colocated server's weights and cache
# What one of the head's FLOPs costs beside one of a layer's products, which bring attention and collectives with them.
HEAD_WEIGHT = 0.5
DIRECT_LAYER_KERNELS: tuple[KernelName, ...] = ("norm", "rotation", "swiglu")


def layers_per_chunk(model: Architecture, parallel: ParallelConfig) -> list[int]:
    """In model order. The last chunk also runs the head, and so gives up some of its layers to the others."""
    layers = len(model.layers)
    others = parallel.pipeline * parallel.virtual_pipeline - 1
    if not others:
        return [layers]
    head = HEAD_WEIGHT * layers * model.forward_flops(0, 0, scored_rows=1) / model.forward_flops(1, 0, scored_rows=0)

    def busiest_chunk(last: int) -> float:
        return max(last + head, divide_up(layers - last, others))

    last = min(range(max(layers // (others + 1), 1), 0, -1), key=busiest_chunk)
    return [(layers - last) // others + (chunk < (layers - last) % others) for chunk in range(others)] + [last]


def chunks_of_stage(model: Architecture, parallel: ParallelConfig, stage: int) -> list[tuple[Layer, ...]]:
    """An interleaved pipeline deals the chunks to its stages in turn."""
    bounds = pairwise(accumulate(layers_per_chunk(model, parallel), initial=0))
    return [tuple(model.layers[first:end]) for first, end in bounds][stage :: parallel.pipeline]


def layers_of_stage(model: Architecture, parallel: ParallelConfig, stage: int) -> list[Layer]:
    return [layer for chunk in chunks_of_stage(model, parallel, stage) for layer in chunk]


def layers_by_recompute(config: Config, model: Architecture, stage: int) -> Counter[tuple[Layer, Recompute]]:
    counts: Counter[tuple[Layer, Recompute]] = Counter()
    for chunk in chunks_of_stage(model, config.parallel, stage):
        recomputed = config.train.recompute_layers or len(chunk)
        for first, layers in ((0, chunk[:recomputed]), (recomputed, chunk[recomputed:])):
            for layer, run in groupby(layers):  # a plan calls this very often
                counts[layer, config.train.recompute_of(first)] += len(list(run))
    return counts


def padded_vocab_size(vocab_size: int, tensor: int) -> int:
    return round_up(vocab_size, 64 * tensor)


def expert_tensor_size(parallel: ParallelConfig) -> int:
    """Under expert parallelism each expert stays whole, and tensor ranks hold different experts."""
    return parallel.tensor if parallel.expert == 1 else 1


def gathers_tokens(expert_ranks: int, kind: Experts) -> bool:
    """Whether to send each token to all expert ranks moves no more than to send it once for each of its experts."""
    return expert_ranks <= kind.per_token


def with_default_overlap(parallel: ParallelConfig, ranks: int) -> ParallelConfig:
    """Overlap changes no result, and gains something wherever several ranks hold the same weights."""
    reduce = parallel.overlap_grad_reduce
    gather = parallel.overlap_param_gather
    if reduce is None:
        reduce = bool(gather) or ranks > parallel.tensor * parallel.pipeline
    return parallel.model_copy(
        update={"overlap_grad_reduce": reduce, "overlap_param_gather": reduce if gather is None else gather}
    )


def runs_as_one_function(layer: Layer, tensor: int) -> bool:
    """Whether policy/layers/direct.py takes this kind of layer."""
    kind = layer.attention
    return isinstance(kind, Attention) and not kind.output_gate and tensor <= kind.kv_heads


def packs_in_rounds(parallel: ParallelConfig, train: TrainConfig) -> bool:
    """A pipeline's schedule fixes the order of the passes, so a prefix's backward pass could not come last."""
    return train.share_prefixes and parallel.pipeline == 1


def uses_sequence_parallel(parallel: ParallelConfig, architecture: Architecture) -> bool:
    return parallel.tensor > 1 and (parallel.sequence or architecture.experts is not None)


def fewest_ranks(parallel: ParallelConfig) -> int:
    return math.lcm(parallel.ranks_per_replica, parallel.pipeline * parallel.expert)


def context_tokens(config: Config, architecture: Architecture) -> int:
    return config.rollout.max_context_tokens or architecture.max_positions


def may_fill_the_context(config: Config) -> bool:
    return config.environment.max_turns > 1 or config.data.supervised


def longest_sequence(config: Config, architecture: Architecture) -> int:
    """Prompt plus response. Without `data.max_prompt_tokens` the prompt counts as short."""
    if may_fill_the_context(config):
        return context_tokens(config, architecture)
    wanted = (config.data.max_prompt_tokens or 0) + config.rollout.max_new_tokens
    return min(wanted, context_tokens(config, architecture))


def describe_layout(parallel: ParallelConfig, architecture: Architecture | None, ranks: int) -> str:
    data = ranks // parallel.ranks_per_replica
    text = f"tensor {parallel.tensor} × pipeline {parallel.pipeline} × context {parallel.context} × data {data}"
    text += f" = {ranks} rank{'s' * (ranks > 1)}" + (f", expert {parallel.expert}" if parallel.expert > 1 else "")
    if architecture and uses_sequence_parallel(parallel, architecture):
        text += ", sequence parallel"
    if architecture and parallel.pipeline > 1:
        text += f", layers by chunk {layers_per_chunk(architecture, parallel)}"
    return text


class Placement(NamedTuple):
    """Where servers run. Every node has the same."""

    colocated: bool
    devices: list[range]  # of each server, or of this node's part of it
    nodes: int = 1  # that one server spans


def place_servers(config: Config, gpus: int, trainer_gpus: int) -> Placement:
    """On CPU, `gpus` is 0 and only the lengths of the devices matter."""
    colocate = config.rollout.colocate
    if colocate is None:
        colocate = 0 < gpus <= trainer_gpus
    first, free = (0, trainer_gpus) if colocate else (trainer_gpus, gpus - trainer_gpus)
    if gpus and not free:
        raise InputError(
            "the trainer leaves no GPU for the servers; add server nodes, use fewer ranks, or set rollout.colocate"
        )
    tensor = config.server.tensor
    nodes = 1
    if isinstance(tensor, list):
        sizes = tensor
    else:
        nodes = config.server.nodes or (divide_up(tensor, free) if gpus else 1)
        if tensor % nodes:
            raise InputError(
                f"server.tensor ({tensor}) must divide evenly over the {nodes} nodes of a server; "
                "change it, or set server.nodes"
            )
        if nodes > 1 and (given := [f for f in MEETING_FLAGS if flag_value(config.server.args, f) is not None]):
            raise InputError(f"with this server.tensor the job sets {given[0]} itself; remove it from server.args")
        sizes = [tensor // nodes] * (config.server.count or max(free * nodes // tensor if gpus else 1, 1))
    if gpus and sum(sizes) > free:
        raise InputError(
            f"server.count and server.tensor ask for {sum(sizes)} GPUs, but the node has {free} for servers; "
            "lower them, change rollout.colocate, or attach to other nodes with rollout.servers"
        )
    starts = [first + sum(sizes[:index]) for index in range(len(sizes))]
    return Placement(colocate, [range(start, start + size) for start, size in zip(starts, sizes)], nodes)


def require_whole_servers(placement: Placement, nodes: int) -> None:
    if nodes % placement.nodes:
        raise InputError(
            f"a server of this server.tensor spans {placement.nodes} nodes, and servers have {counted(nodes, 'node')}; "
            f"give them a multiple of {placement.nodes}, or lower server.tensor"
        )


def teacher_devices(config: Config, gpus: int, trainer_gpus: int) -> range:
    """For a teacher that the job serves. On CPU only its length matters."""
    size = config.algorithm.distillation.tensor
    if gpus and trainer_gpus + size > gpus:
        raise InputError(
            f"algorithm.distillation.teacher needs {counted(size, 'GPU')} beside the {trainer_gpus} ranks of a node, "
            f"which has {gpus}; use fewer ranks, or serve the teacher elsewhere and give its URL"
        )
    return range(gpus - size, gpus) if gpus else range(size)


def gpus_beside_the_teacher(config: Config, gpus: int, trainer_gpus: int) -> int:
    return teacher_devices(config, gpus, trainer_gpus).start if config.algorithm.distillation.model else gpus
