"""The process of one step. It calls a function, and prints and writes each record that this yields."""

import argparse
import dataclasses
import json
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_rl.benchmarks.card.parts import ROOT
from megatron_rl.benchmarks.harness import Bench
from megatron_rl.config.document import read_document
from megatron_rl.config.load import parse_section
from megatron_rl.config.schema import Config
from megatron_rl.models.hf.published import PUBLISHED_CONFIGS
from megatron_rl.runtime.files import replace_file
from megatron_rl.runtime.world import World

# For a tiny model of a recipe's family.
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


@dataclasses.dataclass(frozen=True)
class Setup:
    """The first argument of a step's function."""

    small: bool
    scratch: Path

    def bench(self, world: World | None = None) -> Bench:
        return Bench(world or World.join("cuda"), 1 if self.small else 5, [], self.small, self.scratch)


def read_recipe(setup: Setup, name: str) -> tuple[Config, dict[str, Any]]:
    """A shipped recipe, whose model is a folder without weights, and that model's config.json."""
    values = read_document(ROOT / f"configs/recipes/{name}.yaml", []).values
    model = PUBLISHED_CONFIGS[values["model"]["path"]]
    if setup.small:
        model = {key: SMALL_SIZES.get(key, value) for key, value in model.items()}
    folder = setup.scratch / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model))
    values["model"]["path"] = str(folder)
    return parse_section(Config, "", values), model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", metavar="MODULE:FUNCTION")
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    function = pkgutil.resolve_name(arguments.function)
    results: dict[str, list[dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        for record in function(Setup(arguments.small, Path(scratch)), *arguments.arguments):
            print(record, flush=True)
            results.setdefault(f"{type(record).__name__.lower()}s", []).append(dataclasses.asdict(record))
            replace_file(arguments.json, json.dumps(results, indent=1) + "\n")
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0 if all(not check["faults"] for check in results.get("checks", [])) else 1


if __name__ == "__main__":
    sys.exit(main())
