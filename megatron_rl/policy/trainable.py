"""What trains in a model, apart from the model: its weights, gradient, moments and step count.

So several adapters can take turns in one. The model is built with the largest, and a smaller one fills only its own
part. The rest of both factors is zero, so it gets no gradient and stays zero.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.models.hf.peft_folder import Factors
from megatron_rl.models.lora import Lora
from megatron_rl.policy.layers.adapter import Adapter
from megatron_rl.policy.model import Model
from megatron_rl.policy.optimizer import MOMENTS
from megatron_rl.policy.residency import HostCopy
from megatron_rl.policy.trainer import Learner

WEIGHTS = "param"  # the optimizer's name for its float32 master weights

type AdapterState = dict[str, Factors]  # by WEIGHTS, and each of MOMENTS


class WeightsCopy:
    """This rank's part of the weights that train, in host memory."""

    def __init__(self, model: Model) -> None:
        self.copies = [HostCopy(buffer.param_data) for buffer in model.flat_buffers]
        self.scales = [layer.scale for layer in _layers(model)]

    @torch.no_grad()
    def write_to(self, model: Model) -> None:
        for copy, buffer in zip(self.copies, model.flat_buffers):
            copy.write_to(buffer.param_data)
        for scale, layer in zip(self.scales, _layers(model)):
            layer.scale = scale


class Trainable:
    """This rank's part of all that trains, in host memory."""

    def __init__(self, learner: Learner) -> None:
        self.weights = WeightsCopy(learner.model)
        self.updates = learner.optimizer.updates
        self.has_gradient = learner.has_gradient
        self.copies = list(map(HostCopy, _state_tensors(learner)))

    @torch.no_grad()
    def write_to(self, learner: Learner) -> None:
        self.weights.write_to(learner.model)
        learner.clear_gradient()
        learner.has_gradient = self.has_gradient
        learner.optimizer.set_update_count(self.updates)
        for copy, tensor in zip(self.copies, _state_tensors(learner), strict=True):
            copy.write_to(tensor)


@torch.no_grad()
def start_afresh(learner: Learner, keeps_masters: bool = False) -> None:
    """From the model's weights as they are, with no gradient and no step behind them."""
    learner.clear_gradient()
    learner.optimizer.set_update_count(0)
    for parameter in (each for chunk in learner.model.chunks for each in chunk.parameters() if each.requires_grad):
        if held := learner.optimizer.held_range(parameter):
            elements, state = held
            if not keeps_masters:
                state[WEIGHTS].copy_(parameter.view(-1)[elements.start : elements.stop])
            for moment in MOMENTS:
                state[moment].zero_()
    learner.optimizer.adopt_loaded_state()


@torch.no_grad()
def show_adapter(model: Model, scale: float, factors: Factors) -> None:
    """Changes only what the model computes with, and not what the optimizer holds."""
    for layer in _layers(model):
        layer.scale = scale
        for parameter, values in _stacked(layer, factors):
            parameter.copy_(values)


@torch.no_grad()
def load_adapter_state(learner: Learner, scale: float, state: AdapterState, updates: int) -> None:
    """Whatever `state` lacks is zero."""
    show_adapter(learner.model, scale, state[WEIGHTS])
    learner.clear_gradient()
    learner.optimizer.set_update_count(updates)
    for layer in _layers(learner.model):
        for kind in (WEIGHTS, *MOMENTS):
            for parameter, values in _stacked(layer, state.get(kind, {})):
                if held := learner.optimizer.held_range(parameter):
                    elements, tensors = held
                    tensors[kind].copy_(values.view(-1)[elements.start : elements.stop])
    learner.optimizer.adopt_loaded_state()


def gather_adapter(learner: Learner, lora: Lora, kind: str | None = None) -> Factors:
    """Every rank calls this, and rank 0 gets the factors that the model computes with, or that kind of their state."""
    assert learner.model.adapters
    learner.optimizer.set_update_count(learner.optimizer.updates)
    held = {}
    for layer in _layers(learner.model):
        stacked = (_whole(learner, layer.a, kind), _whole(learner, layer.b, kind)) if kind else None
        for name in (name for name in layer.places if name in lora.shapes):
            a, b = layer.factors_of(name, stacked)
            held[name] = a[: lora.rank], b[:, : lora.rank]
    return learner.model.adapters.gather(learner.world, held)


def _layers(model: Model) -> list[Adapter]:
    return model.adapters.layers if model.adapters else []


def _state_tensors(learner: Learner) -> list[Tensor]:
    learner.optimizer.set_update_count(learner.optimizer.updates)  # which makes the moments, if no step has
    gradients = [buffer.grad_data for buffer in learner.model.flat_buffers if learner.has_gradient]
    return [tensor.detach().view(-1) for tensor in (*learner.optimizer.state_tensors(), *gradients)]


def _stacked(layer: Adapter, factors: Factors) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the layer's two parameters, with the factors in its shape."""
    stacked = (torch.zeros(layer.a.shape), torch.zeros(layer.b.shape))
    for name in (name for name in layer.places if name in factors):
        given_a, given_b = factors[name]
        a, b = layer.factors_of(name, stacked)
        a[: len(given_a)] = given_a
        b[:, : len(given_a)] = given_b
    return zip((layer.a, layer.b), stacked)


def _whole(learner: Learner, parameter: Tensor, kind: str) -> Tensor:
    """Each data-parallel rank holds the state of one range of a parameter."""
    whole = torch.zeros(parameter.shape, device=parameter.device)
    if held := learner.optimizer.held_range(parameter):
        elements, tensors = held
        whole.view(-1)[elements.start : elements.stop] = tensors[kind].detach()
    if getattr(parameter, "allreduce", True):
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    else:
        replicas = parallel_state.get_expert_data_parallel_group()
    dist.all_reduce(whole, group=replicas)
    return whole
