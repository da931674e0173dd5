"""Checks and times this checkout on one GPU with no network."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from megatron_rl.benchmarks.card import wheels
from megatron_rl.benchmarks.card.parts import PART_SECONDS, PARTS, ROOT, Mode
from megatron_rl.benchmarks.card.runner import Runner
from megatron_rl.runtime.child_process import child_environment


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    folder = arguments.wheels.resolve()
    if arguments.command == "wheels":
        return wheels.download(folder, arguments.flash_attention_4)
    if not any(folder.glob("*.whl")):
        parser.error(f"there are no wheels in {folder}; run `launch/card wheels` on a machine with a network")

    mode = Mode(arguments.small, arguments.null)
    steps = list(PARTS[arguments.command](mode))
    names = [step.name for step in steps]
    if unknown := set(arguments.only) - set(names):
        parser.error(f"--only {', '.join(unknown)}: part {arguments.command} has {', '.join(names)}")
    chosen = [step for step in steps if step.name in (arguments.only or names)]
    # A second try at some steps must not replace the results of the others.
    file = arguments.out.resolve() / f"{'-'.join(['part', arguments.command, *arguments.only])}.json"
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="card-") as packages:
        runner = Runner(file, _environment(Path(packages), folder), PART_SECONDS, arguments.patience, mode.caveat)
        preparation = [wheels.installation(folder, Path(packages)), mode.step("machine", 60, "checks:machine")]
        return 0 if runner.run([*preparation, *chosen]) else 1


def _environment(packages: Path, wheel_folder: Path) -> dict[str, str]:
    environment = child_environment()
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every step would compile Megatron again
    # The null runtime installs FlashAttention-4 for itself. It gets that only where a GPU would, and from the wheels.
    has_flash_attention_4 = any(wheel_folder.glob("flash_attn_4-*.whl"))
    environment |= {"NULL_CUDA_FA4": str(int(has_flash_attention_4))}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheel_folder.as_uri()}
    # The checkout comes first, since verl's wheel has a `tests` package of its own.
    paths = [ROOT, ROOT / "patches", packages, environment.get("PYTHONPATH")]
    python_path = os.pathsep.join(str(path) for path in paths if path)
    return environment | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be a number above 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="launch/card", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    with_wheels = argparse.ArgumentParser(add_help=False)
    with_wheels.add_argument("--wheels", type=Path, default=ROOT / "wheels", metavar="FOLDER", help="default: wheels/")
    add = commands.add_parser("wheels", parents=[with_wheels], help="fill the folder of wheels").add_argument
    add("--flash-attention-4", action="store_true", help="with its compiler, which is about 100 MiB")
    for number, part in PARTS.items():
        add = commands.add_parser(number, parents=[with_wheels], help=part.__doc__).add_argument
        add("--out", type=Path, default=ROOT / "runs/card", metavar="FOLDER", help="default: runs/card/")
        add("--only", action="append", default=[], metavar="STEP", help="run just this step; may be repeated")
        add("--small", action="store_true", help="tiny sizes, which only show that the steps work")
        add("--null", action="store_true", help="run on the null CUDA runtime, with no GPU; implies --small")
        add("--patience", type=_positive, default=1.0, metavar="FACTOR", help="multiplies every time limit")
    return parser


if __name__ == "__main__":
    sys.exit(main())
