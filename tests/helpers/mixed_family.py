"""A family that only the tests have: GLM-4.5 without its shared experts, so that transformers is its reference.

Its first layer is dense and the others have experts, which are chosen with the help of a float32 buffer.
"""

from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

from megatron_rl.models.families import FAMILIES
from megatron_rl.models.families.family import Family
from megatron_rl.models.layer_kinds import Experts
from tests.helpers import reference
from tests.helpers.support import weights

BIAS = "e_score_correction_bias"
SETTINGS = {
    "model_type": "glm4_moe",
    "head_dim": 16,
    "partial_rotary_factor": 1.0,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 0,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


class Mixed(Family):
    def mlp(self, layer):
        if layer < self.config["first_k_dense_replace"]:
            return super().mlp(layer)
        sizes = map(self.whole_number, ("moe_intermediate_size", "n_routed_experts", "num_experts_per_tok"))
        return Experts(*sizes, normalize=True, scoring="biased_sigmoid")


def registered():
    return mock.patch.dict(FAMILIES, glm4_moe=Mixed)


def write_model(folder):
    """The biases are large enough to change which experts are chosen, and bfloat16 cannot hold them."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**reference.SHAPE | SETTINGS)
    )
    model.save_pretrained(folder)
    tensors = {name: tensor.bfloat16().float() for name, tensor in weights(folder).items() if tensor.numel()}
    tensors |= {name: 0.3 * torch.randn(4) for name in tensors if name.endswith(BIAS)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
