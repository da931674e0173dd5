"""How long the host takes to launch a microbatch's kernels, however few its tokens.

The figures are from `trace.py --host-time`, by the method in docs/performance.md.
"""

from megatron_rl.config.schema import Config
from megatron_rl.layout.ranks import DIRECT_LAYER_KERNELS, layers_by_recompute, runs_as_one_function
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.mlp_kinds import Experts

# Seconds for the forward and the backward pass together.
DIRECT_LAYER = 1.2e-3  # as one autograd function
LAYER_OF_MODULES = 3.0e-3
TRANSFORMER_ENGINE_LAYER = 3.5e-3
COLLECTIVES = 1.0e-3  # in addition, with tensor ranks
EXPERTS = 2.0e-3  # in addition
ADAPTERS = 2.0e-3  # in addition
EMBEDDING_AND_HEAD = 5e-3
FORWARD_SHARE = 0.42


def host_seconds(config: Config, model: Architecture, stage: int) -> tuple[float, float]:
    """Of the forward pass, and of the backward pass with any recompute."""
    tensor = config.parallel.tensor
    may_be_direct = not config.model.lora and set(config.train.avoid_kernels).isdisjoint(DIRECT_LAYER_KERNELS)
    forward = backward = 0.0
    for (layer, recompute), count in layers_by_recompute(config, model, stage).items():
        is_direct = runs_as_one_function(layer, tensor) and may_be_direct and recompute != "attention"
        if config.model.layers == "transformer_engine" or config.model.fp8:
            seconds = TRANSFORMER_ENGINE_LAYER
        elif is_direct:
            seconds = DIRECT_LAYER
        else:
            seconds = LAYER_OF_MODULES
        seconds += EXPERTS * isinstance(layer.mlp, Experts) + ADAPTERS * bool(config.model.lora)
        seconds += COLLECTIVES * (tensor > 1)
        forward += count * seconds * FORWARD_SHARE
        backward += count * seconds * (1 if recompute == "full" else 1 - FORWARD_SHARE)
    ends = EMBEDDING_AND_HEAD / 2 * (stage == config.parallel.pipeline - 1)
    return forward + ends, backward + ends
