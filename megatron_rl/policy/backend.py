"""Chooses the layer spec and fused extensions, and readies Megatron for the device before it is imported."""

import importlib
import logging
import warnings
from dataclasses import dataclass

import torch

from megatron_rl.config.schema import ModelConfig
from megatron_rl.policy.extensions import APEX, EXTENSIONS, TRANSFORMER_ENGINE
from megatron_rl.runtime.errors import InputError
from megatron_rl_patches import megatron_cpu, megatron_weight_gradients, require_version

log = logging.getLogger("megatron_rl")


@dataclass(frozen=True)
class Backend:
    transformer_engine: bool
    fused_kernels: bool  # Triton's, and weight gradients that their products add straight into float32
    description: str


def prepare_backend(model: ModelConfig, device: torch.device, offloads_optimizer: bool = False) -> Backend:
    cuda = device.type == "cuda"
    has_te, has_apex = cuda and TRANSFORMER_ENGINE.works, cuda and APEX.works
    use_te = has_te and model.layers != "local"
    if not use_te and (model.layers == "transformer_engine" or model.fp8):
        advice = (cuda and TRANSFORMER_ENGINE.fault) or "install it as docs/install.md describes"
        raise InputError(f"model.layers: transformer_engine and model.fp8 need Transformer Engine on CUDA; {advice}")
    for extension in EXTENSIONS if cuda else ():
        if extension.fault:
            log.warning(f"{extension.fault}. The job goes on without it")
    for noisy in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*global process groups in megatron", FutureWarning)
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* deprecated", FutureWarning)
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed")
    with warnings.catch_warnings(action="ignore"):
        require_version("megatron-core")
        if not cuda:
            megatron_cpu.install()
        importlib.import_module("megatron.core.models.gpt")
        if cuda:
            megatron_weight_gradients.install()
    optimizer = "Transformer Engine's" if has_te else "apex's" if has_apex else "torch's"
    attention = "varlen flash" if cuda and model.dtype == "bfloat16" else "SDPA"
    own_attention = use_te and model.dtype == "bfloat16"
    layers = "Transformer Engine layers" + " in FP8" * model.fp8 if use_te else "local layers"
    parts = [
        layers,
        f"its attention ({attention} for shared prefixes and context slices)"
        if own_attention
        else f"{attention} attention",
        "torch's fused AdamW on the host" if cuda and offloads_optimizer else f"{optimizer} fused AdamW",
        "Triton head and layer kernels" if cuda else "torch head",
    ]
    return Backend(use_te, cuda, ", ".join(parts))
