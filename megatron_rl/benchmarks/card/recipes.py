"""The shipped recipes, with a tiny model of the same family where a step runs at small sizes."""

import json
from typing import Any

from megatron_rl.benchmarks.card.parts import ROOT
from megatron_rl.benchmarks.card.step import Setup
from megatron_rl.config.document import read_document
from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import Config
from megatron_rl.models.hf.published import PUBLISHED_CONFIGS

SMALL_SIZES = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "moe_intermediate_size": 64,
    "num_experts": 16,  # the experts for each token stay, since they decide how tokens travel
}


def read_recipe(setup: Setup, name: str) -> tuple[Config, dict[str, Any]]:
    """The config, whose model is a folder without weights, and that model's config.json."""
    values = read_document(ROOT / f"configs/recipes/{name}.yaml", []).values
    model = PUBLISHED_CONFIGS[values["model"]["path"]]
    if setup.small:
        model = {key: SMALL_SIZES.get(key, value) for key, value in model.items()}
    folder = setup.scratch / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model))
    values["model"]["path"] = str(folder)
    return parse_section(Config, "", values), model
