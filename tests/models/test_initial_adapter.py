"""An adapter for `model.lora.init` that could never train is refused before the run."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import read_architecture
from megatron_rl.runtime.errors import InputError


@pytest.fixture
def start_from(live_config, model, tmp_path):
    def run(alpha=4, a=1.0, b=1.0):
        hidden, module = read_architecture(model()).hidden_size, "base_model.model.model.layers.0.mlp.up_proj"
        width = json.loads((model() / "config.json").read_text())["intermediate_size"]
        factors = {"A": torch.full((2, hidden), a), "B": torch.full((width, 2), b)}
        (folder := tmp_path / "adapter").mkdir()
        tensors = {f"{module}.lora_{side}.weight": factor for side, factor in factors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": alpha}))
        return preflight(live_config({"model": {"lora": {"init": folder}}}), [], 1)

    return run


@pytest.mark.parametrize("alpha", [0, -8, math.nan, math.inf, False])
def test_an_alpha_that_is_no_positive_number(alpha, start_from):
    with pytest.raises(InputError, match="model.lora: .* has lora_alpha"):
        start_from(alpha)


@pytest.mark.parametrize(("a", "b", "words"), [(0.0, 0.0, "are zero"), (math.nan, 0.0, "NaN"), (1.0, math.inf, "NaN")])
def test_factors_that_can_get_no_gradient(a, b, words, start_from):
    with pytest.raises(InputError, match=f"up_proj .*{words}"):
        start_from(a=a, b=b)


def test_a_fresh_adapter_has_one_factor_of_zeros(start_from):
    assert start_from(b=0.0).config.model.lora.alpha == 4
