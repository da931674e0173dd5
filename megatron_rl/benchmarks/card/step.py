"""The process of one step. It calls a function, and prints and writes each record that this yields."""

import argparse
import dataclasses
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_rl.benchmarks.card.runner import write_json
from megatron_rl.benchmarks.harness import Bench
from megatron_rl.runtime.world import World


@dataclasses.dataclass(frozen=True)
class Setup:
    """The first argument of a step's function."""

    small: bool
    scratch: Path

    def bench(self, world: World | None = None) -> Bench:
        return Bench(world or World.join("cuda"), 1 if self.small else 5, [], self.small, self.scratch)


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
            write_json(arguments.json, results)
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0 if all(not check["faults"] for check in results.get("checks", [])) else 1


if __name__ == "__main__":
    sys.exit(main())
