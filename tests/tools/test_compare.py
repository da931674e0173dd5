"""Comparisons of runs, and reports."""

import fcntl
import json
import math
import re
import socket
from unittest import mock

import numpy as np
import pytest
import torch
import yaml

from megatron_rl.cli import main
from tests import seed_rates
from tests.helpers.ranks import train_here
from tests.helpers.support import write_lines


def curve(folder, changes=None, steps=range(1, 7), config=None):
    folder.mkdir()
    rows = [{"step": s, "train/loss": 0.1 / s, "reward/mean": s / 10, "time/step": len(str(folder)) + s} for s in steps]
    write_lines(folder / "metrics.jsonl", [row | (changes or {}).get(row["step"], {}) for row in rows])
    if config:
        (folder / "config.resolved.yaml").write_text(yaml.safe_dump(config))
    return str(folder)


def judge(capsys, *arguments):
    capsys.readouterr()
    code = main(["compare", *map(str, arguments), "--json"])
    result = json.loads(capsys.readouterr().out)
    return code, *[(first["step"], first["metric"]) for first in result.get("differences", [])[:1]]


@pytest.mark.parametrize("baselines", [1, 3])
@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({}, (0,)),
        ({"changes": {2: {"train/loss": 0.05001}}}, (0,)),
        ({"changes": {s: {"reward/mean": 2} for s in (4, 5, 6)}}, (1, (4, "reward/mean"))),
        ({"changes": {3: {"train/loss": math.nan}}}, (1, (3, "train/loss"))),
        ({"changes": {3: {"reward/mean": None}}}, (1, (3, "reward/mean"))),
        ({"steps": [1, 2, 4, 5, 6]}, (1, (3, "train/loss"))),
        ({"steps": [1, 2]}, (1, (3, "train/loss"))),
        ({"config": {"run": {"steps": 9}}}, (1, (7, "train/loss"))),
        ({"steps": []}, (2,)),
        ({"steps": [1, 2, 2]}, (2,)),
    ],
)
def test_verdicts(run, expected, baselines, tmp_path, capsys):
    assert (
        judge(capsys, curve(tmp_path / "run", **run), *(curve(tmp_path / f"base{i}") for i in range(baselines)))
        == expected
    )


def test_nan_on_both_sides_and_a_torn_file_never_pass(tmp_path, capsys):
    assert judge(capsys, *(curve(tmp_path / name, {2: {"train/loss": math.nan}}) for name in "ab"))[0] == 1
    with open(f"{curve(tmp_path / 'c')}/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "tr')
    assert judge(capsys, tmp_path / "c", curve(tmp_path / "d")) == (1, (7, "train/loss"))
    assert judge(capsys, tmp_path / "c", tmp_path / "absent") == (2,)


def test_a_limit_on_steps_excuses_only_what_lies_beyond_it(tmp_path, capsys):
    both_died = [curve(tmp_path / name, config={"run": {"steps": 9}}) for name in "ab"]
    assert judge(capsys, *both_died, "--steps", 6) == (0,)
    assert judge(capsys, *both_died, "--steps", 8) == (1, (7, "train/loss"))


def test_another_trainers_events_and_names(tmp_path, capsys):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path / "events")) as writer:
        for step in range(1, 9):
            writer.add_scalar("actor/pg_loss", 0.1 / step, step)
    arguments = (curve(tmp_path / "run"), tmp_path / "events", "--steps", 6)
    assert judge(capsys, *arguments) == (2,)
    assert judge(capsys, *arguments, "--map", "actor/pg_loss=train/loss") == (0,)


def test_rates_against_five_simulated_seeds():
    rng = np.random.default_rng(1)
    false_alarms, *detections = seed_rates.alarm_rates(
        lambda: [seed_rates.simulated(rng) for _ in range(6)], 300
    ).values()
    assert false_alarms < 0.05 and min(detections) >= 0.95


@pytest.mark.parametrize("seeds", [2, 3])
def test_few_seeds_still_show_a_collapse(seeds):
    rng = np.random.default_rng(1)
    false_alarms, collapse, _ = seed_rates.alarm_rates(
        lambda: [seed_rates.simulated(rng) for _ in range(seeds + 1)], 300
    ).values()
    assert false_alarms < 0.05 and collapse >= 0.95


def test_a_rare_step_of_loss_is_no_shift_if_seeds_have_them_too(tmp_path, capsys):
    def sparse(name, blips):
        return curve(tmp_path / name, {s: {"train/loss": blips.get(s, 0.0)} for s in range(1, 31)}, range(1, 31))

    seeds = [sparse(f"seed{i}", {i + 1: -0.02}) for i in range(5)]
    assert judge(capsys, sparse("late", {25: -0.02}), *seeds) == (0,)
    assert judge(capsys, sparse("huge", {25: -2.0}), *seeds) == (1, (25, "train/loss"))


def train_with_fault(config, fault, *overrides):
    from megatron_rl.policy import model

    finalise = model.finalize_model_grads

    def doubled(chunks):
        finalise(chunks)
        chunks[0].scale_gradients(torch.tensor(2.0))

    with mock.patch.object(model, "finalize_model_grads", {"doubled": doubled, "unsynced": lambda chunks: None}[fault]):
        train_here(config, "parallel.overlap_grad_reduce=false", *overrides)  # or the backward pass would sync them


@pytest.mark.slow
def test_layouts_agree_and_planted_faults_show_at_the_first_step(ranks, replay_config, tmp_path, capsys):
    config = replay_config()

    def against_single(name, size, function, *arguments):
        ranks(size).run(function, config, *arguments, f"run.dir={tmp_path / name}")
        return judge(capsys, tmp_path / name, tmp_path / "single")

    assert against_single("single", 1, train_here) == (0,)
    assert against_single("tp2pp2", 8, train_here, "parallel={tensor: 2, pipeline: 2}") == (0,)
    assert against_single("dp2", 2, train_here) == (0,)
    for name, function, change in (
        ("doubled", train_with_fault, "doubled"),
        ("unsynced", train_with_fault, "unsynced"),
        ("temperature", train_here, "rollout.temperature=0.75"),
    ):
        code, (step, _) = against_single(name, 2, function, change)
        assert (code, step) == (1, 1)
    main(["compare", str(tmp_path / "temperature"), str(tmp_path / "single")])
    assert "config rollout.temperature: 0.75 against 0.7" in capsys.readouterr().out
    assert judge(capsys, tmp_path / "dp2/tensorboard", tmp_path / "single/metrics.jsonl") == (0,)


def test_a_report_is_self_contained_escaped_and_private(tmp_path):
    private = [
        "/home/someone/data",
        "gpu-node-17",
        "10.1.2.3",
        "hf_abcdefghijklmnopqrstu",
        "s3cr3t",
        socket.gethostname() + " ",
    ]
    config = {
        "run": {"seed": 0, "dir": str(tmp_path)},
        "data": {"train": "/home/someone/data/train.jsonl"},
        "rollout": {"servers": ["http://gpu-node-17:30000"]},
        "reward": {"args": {"api_key": "s3cr3t", "url": "http://10.1.2.3/x"}},
    }
    runs = [
        curve(tmp_path / name, config=config | {"optimizer": {"lr": lr}})
        for name, lr in (("<i>a", 1), ("b", 2), ("c", 2))
    ]
    sample = {
        "step": 1,
        "reward": 0,
        "prompt": " ".join(private[:4] + private[5:]),
        "response": "<script>alert(1)</script> 3/4",
    }
    write_lines(tmp_path / "b/samples.jsonl", [sample])
    write_lines(tmp_path / "b/warnings.jsonl", [{"step": 2, "name": "truncated", "message": "<b>most</b>"}])
    assert main(["report", *runs, "-o", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    absent = [*private, str(tmp_path), "someone", "<script", "<i>a", "<b>most", "src=", 'href="http', "@import"]
    assert [text for text in absent if text in page] == []
    present = [
        "&lt;script&gt;alert(1)&lt;/script&gt; 3/4",
        "agree",
        "optimizer.lr",
        "train.jsonl",
        "mean and range",
        "<svg",
    ]
    assert [text for text in present if text not in page] == []


@pytest.mark.parametrize("config", ["run: myrun", "run: {steps: many}", "rollout: {servers: 3}"])
def test_another_trainers_config_beside_the_metrics_does_no_harm(config, tmp_path):
    (tmp_path / "config.resolved.yaml").write_text(config)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "train/loss": 1.0}\n')
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 0
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0


def test_the_report_draws_each_part_of_the_reward_and_shows_the_best_and_worst_samples(tmp_path):
    names = {"reward/mean": 0.1, "reward/format": 0.0, "eval/aime/pass@4": 0.5, "eval/aime/prompts": 30}
    write_lines(tmp_path / "metrics.jsonl", [{"step": step} | names for step in (1, 2)])
    samples = [
        {"step": 1, "reward": n, "prompt": "Q", "response": f"reply-{n}", "texts": {"why": "<b>"}} for n in range(9)
    ]
    write_lines(tmp_path / "samples.jsonl", samples[4:] + samples[:4])
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert re.findall("<figcaption>(.*?)<", page) == ["reward/mean", "reward/format", "eval/aime/pass@4"]
    assert re.findall(r"reply-(\d)", page) == list("876012") and "why: &lt;b&gt;" in page


def test_the_report_draws_a_lone_held_out_set_once(tmp_path):
    names = [f"eval/{source}{name}" for source in ("", "eval/") for name in ("reward", "pass@1", "episodes")]
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1} | dict.fromkeys(names, 0.5)])
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    assert re.findall("<figcaption>(.*?)<", (tmp_path / "report.html").read_text()) == ["eval/reward", "eval/pass@1"]


@pytest.mark.parametrize(
    ("status", "is_locked", "steps", "said"),
    [
        ("running", False, 2, ["died after step 2 of 9"]),
        ("running", False, 0, ["died before step 1 of 9"]),
        ("running", True, 2, ["is still running"]),
        ("failed", False, 2, ["failed after step 2 of 9"]),
        ("finished", False, 9, []),
    ],
)
def test_the_report_says_when_a_run_has_not_finished(status, is_locked, steps, said, tmp_path):
    (run := tmp_path / "run").mkdir()
    if steps:
        write_lines(run / "metrics.jsonl", [{"step": step + 1, "time/step": 1} for step in range(steps)])
    write_lines(run / "run.json", [{"status": status}])
    (run / "config.resolved.yaml").write_text("run: {steps: 9}")
    with (run / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN)
        before = {file: file.stat().st_mtime_ns for file in run.iterdir()}
        assert main(["report", str(run), "-o", str(tmp_path / "report.html")]) == 0
    assert re.findall("<b>run</b> ([^,]*)", (tmp_path / "report.html").read_text()) == said
    assert {file: file.stat().st_mtime_ns for file in run.iterdir()} == before
