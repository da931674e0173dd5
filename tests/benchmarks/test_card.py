"""The runner behind `launch/card`. `.ci/extended card` runs its real steps."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from megatron_rl.benchmarks.card import wheels
from megatron_rl.benchmarks.card.attention import Case
from megatron_rl.benchmarks.card.checks import compare_gradients
from megatron_rl.benchmarks.card.parts import ONE_RANK_TESTS, PART_SECONDS, PARTS, Mode
from megatron_rl.benchmarks.card.runner import Runner, Step
from megatron_rl.kernels.attention import segment_attention
from tests.helpers.support import ROOT, alive, wait_until

GOAL = {"name": "update", "measured": 0.25, "goal": 0.3, "unit": " s", "more_is_better": False}
WRITES_A_GOAL = f"import sys; open(sys.argv[-1], 'w').write({json.dumps({'tables': [{'goals': [GOAL]}]})!r})"


def python(name, program, seconds=60, **keywords):
    return Step(name, [sys.executable, "-I", "-u", "-c", program], seconds, **keywords)


def run(tmp_path, steps, seconds=600, **keywords):
    passed = Runner(tmp_path / "part.json", dict(os.environ), seconds, **keywords).run(steps)
    return passed, json.loads((tmp_path / "part.json").read_text())


def statuses(report):
    return {name: step["status"] for name, step in report["steps"].items()}


def test_a_part_carries_on_past_any_failure_and_writes_as_it_goes(tmp_path, capsys):
    steps = [
        python("fails", f"{WRITES_A_GOAL}; raise ValueError('half done')", takes_json=True),
        python("crashes", "import os; os.abort()"),
        python("hangs", "import time; time.sleep(600)", seconds=0.3),
        Step("is absent", [str(tmp_path / "no-such-program")], 60),
        python("is skipped", "raise SystemExit(1)", reason_to_skip="it needs a GPU"),
        python("looks", f"import shutil; shutil.copy('{tmp_path}/part.json', '{tmp_path}/meanwhile.json')"),
        python("is last", "print('the end')"),
    ]
    passed, report = run(tmp_path, steps)
    earlier = {"fails": "failed", "crashes": "crashed", "hangs": "timed out", "is absent": "failed"}
    earlier |= {"is skipped": "skipped"}
    assert not passed and statuses(report) == earlier | {"looks": "passed", "is last": "passed"}
    meanwhile = json.loads((tmp_path / "meanwhile.json").read_text())
    assert statuses(meanwhile) == earlier | {"looks": "running", "is last": "not started"}
    assert report["steps"]["fails"]["output"][-1] == "ValueError: half done"
    assert report["steps"]["fails"]["results"] == {"tables": [{"goals": [GOAL]}]}
    assert (tmp_path / "part.log").read_text().endswith("== is last\nthe end\n")
    assert "\nupdate: 0.250 s; the goal on an H100 is at most 0.3 s: met\n" in capsys.readouterr().out


def test_the_parts_own_limit_ends_a_step_and_leaves_out_the_rest(tmp_path):
    steps = [python("hangs", "import time; time.sleep(600)", seconds=600), python("late", "pass")]
    passed, report = run(tmp_path, steps, seconds=1)
    assert not passed and statuses(report) == {"hangs": "timed out", "late": "not started"}
    assert "--only late" in report["steps"]["late"]["reason"]


def test_a_step_that_is_stopped_takes_all_its_processes_along(tmp_path, monkeypatch):
    file, started = tmp_path / "pid", []
    program = "import subprocess, time; child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    program += f"open('{file}', 'w').write(str(child.pid)); time.sleep(600)"

    def clock():
        """It passes the limit once the child is there."""
        if not started and file.exists() and file.read_text():
            started.append(psutil.Process(int(file.read_text())))
        return 1e9 if started else 0

    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", clock)
        assert statuses(run(tmp_path, [python("hangs", program)])[1]) == {"hangs": "timed out"}
    wait_until(lambda: not alive(started), 30, "the end of the step's child")


def test_figures_of_the_null_runtime_are_marked_on_every_line(tmp_path, capsys):
    steps = [python("times", f"print('0.25 s'); {WRITES_A_GOAL}", takes_json=True)]
    passed, report = run(tmp_path, steps, caveat=Mode(small=False, null=True).caveat)
    lines = capsys.readouterr().out.splitlines()
    assert passed and "null CUDA runtime" in report["meaningless_because"]
    assert "[meaningless] 0.25 s" in lines and all("meaningless" in line for line in lines if line)


def test_a_wrong_or_missing_gradient_is_a_fault_but_the_rounding_of_bfloat16_is_not():
    exact = dict.fromkeys(("right", "noisy", "wrong", "missing"), torch.ones(4))
    rounded = exact | {"noisy": torch.full((4,), 1.1)}
    ours = exact | {"noisy": torch.full((4,), 1.15), "wrong": torch.full((4,), 1.15), "missing": torch.ones(4) / 0 * 0}
    assert [fault.split()[0] for fault in compare_gradients("", ours, rounded, exact).faults] == ["wrong", "missing"]


@pytest.mark.parametrize("part", PARTS)
def test_every_step_has_its_own_name_and_fits_into_ten_minutes(part):
    steps = list(PARTS[part](Mode(small=False, null=False)))
    assert len({step.name for step in steps}) == len(steps)
    assert max(step.seconds for step in steps) < PART_SECONDS < 600


def test_the_wheels_have_the_versions_that_the_project_pins():
    pinned = [line for file in ROOT.glob("requirements/*.txt") for line in file.read_text().splitlines()]
    carried = dict(pin.split("==") for pin in wheels.requirements(with_flash_attention_4=True))
    shared = [pin.split("==") for pin in pinned if pin.partition("==")[0] in carried]
    assert len(shared) >= len(wheels.TRAINER) and [name for name, version in shared if carried[name] != version] == []


@pytest.mark.parametrize("case", [Case(3, 5), Case(2, 5, prompt=7)], ids=str)
def test_attentions_rate_counts_the_pairs_that_its_segments_attend_to(case):
    segments, tokens = case.segments(torch.device("cpu")), sum(case.lengths)
    zeros = torch.zeros(tokens, 1, tokens)
    seen = segment_attention(zeros, zeros, torch.eye(tokens)[:, None], segments) > 0
    assert seen.sum() == case.pairs + tokens / 2  # published rates count half of the diagonal


def test_the_chosen_tests_exist():
    for file, expressions in ONE_RANK_TESTS.items():
        names = [expression.split()[0] for expression in expressions if expression[0].isalpha()]
        assert [name for name in names if name not in (ROOT / file).read_text()] == []


def test_a_part_says_how_to_get_the_wheels(tmp_path):
    environment = os.environ | {"MEGATRON_RL_PYTHON": sys.executable}
    command = [ROOT / "launch/card", "1", "--wheels", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "run `launch/card wheels`" in result.stderr


def test_the_steps_are_started_with_only_pythons_own_library():
    subprocess.run([sys.executable, "-S", "-c", "import megatron_rl.benchmarks.card.__main__"], cwd=ROOT, check=True)


def test_no_step_imports_the_rollout_side():
    modules = [f"megatron_rl.benchmarks.{name}" for name in ("card.attention", "card.checks", "card.products", "head")]
    program = f"import sys, tests.benchmarks.lone_rank, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"aiohttp", "datasets", "math_verify", "pyarrow", "sglang", "megatron_rl.rollout"} & set(loaded)
