"""`megatron-rl regress`: trains a folder of replayed configs, and compares each with its stored curve."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.runtime import log
from megatron_rl.runtime.child_process import child_environment, tail
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.files import read_lines, read_mapping
from megatron_rl.tools.compare import DEFAULT_METRICS, Options, compare
from megatron_rl.tracking.runs import read_run


def run_suite(
    suite: Path, curves: Path, cases: Sequence[str], overrides: Sequence[str], update: bool, options: Options
) -> bool:
    """Whether every case agrees. `suite`/ranks.json names the cases and the ranks of each."""
    ranks = read_mapping(suite / "ranks.json")
    if not ranks or set(cases) - set(ranks):
        raise InputError(f"{suite / 'ranks.json'} must list the cases to run; it has: {', '.join(ranks) or 'none'}")
    stored = {name: curves / f"{name}.jsonl" for name in cases or ranks}
    missing = [file for file in stored.values() if not file.exists()]
    if missing and not update:
        raise InputError(f"there is no stored curve {missing[0]}; make it with --update")
    agreed = True
    for name, file in stored.items():
        with tempfile.TemporaryDirectory(prefix=f"regress-{name}-") as scratch:
            folder = _train(suite / f"{name}.yaml", ranks[name], overrides, Path(scratch))
            if update:
                logged = read_lines(folder / "metrics.jsonl")
                rows = [{key: row[key] for key in ("step", *DEFAULT_METRICS)} for row in logged]
                curves.mkdir(parents=True, exist_ok=True)
                file.write_text("".join(json.dumps(row) + "\n" for row in rows))
                log.info(f"{name}: stored in {file}")
                continue
            result = compare(read_run(folder), [read_run(file)], options)
        agreed &= not result.differences
        log.info(f"{name}: {result.verdict}" + "".join(f" ({first.detail})" for first in result.differences[:1]))
    return agreed


def _train(config: Path, ranks: int, overrides: Sequence[str], scratch: Path) -> Path:
    torchrun = [sys.executable, "-m", "megatron_rl.tools.torchrun", "--standalone", f"--nproc-per-node={ranks}"]
    job = ["-m", "megatron_rl", str(config), *overrides, f"run.dir={json.dumps(str(scratch / 'run'))}"]
    with (scratch / "log").open("wb") as output:
        if subprocess.run(torchrun + job, stdout=output, stderr=output, env=child_environment()).returncode:
            raise RunError(f"{config} did not train:\n{tail(scratch / 'log')}")
    return scratch / "run"
