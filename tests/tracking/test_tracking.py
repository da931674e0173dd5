"""Health warnings and what the terminal shows."""

import shutil

import pytest

from megatron_rl.config.schema import Config
from megatron_rl.tracking import health
from megatron_rl.tracking.console import StepDisplay
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import metrics, read_lines

HEALTHY = {"train/entropy": 0.45, "rollout/logprob_gap": 0.01, "train/grad_norm": 1.0}


@pytest.mark.parametrize(
    ("name", "metric", "value"),
    [
        ("entropy_collapse", "train/entropy", 0.13),
        ("logprob_gap", "rollout/logprob_gap", 0.05),
        ("gradient_spike", "train/grad_norm", 30.0),
        ("tied_groups", "rollout/tied_group_fraction", 0.9),
        ("truncated", "rollout/truncated_fraction", 0.9),
        ("rejected", "train/rejected_fraction", 0.9),
    ],
)
def test_each_health_warning_fires_once_and_alone(name, metric, value):
    config, rows = Config.model_validate({"model": {"path": "any"}}), [HEALTHY] * 10 + [HEALTHY | {metric: value}] * 10
    fired = []
    for step in range(1, len(rows) + 1):
        fired += [(warning, step > 10) for warning in health.new_warnings(rows[:step], config, {w for w, _ in fired})]
    assert fired == [(name, True)]


def test_a_warning_can_stop_the_run_and_wandb_logs_offline(model, ranks, replay_config, tmp_path):
    correction = {"reject_level": "trajectory", "reject_low": 0.999, "reject_high": 1.001}
    tracking = {"stop_on": ["rejected"], "wandb_project": "tests", "wandb_group": "all-seeds"}
    config, run = (
        replay_config(
            {"algorithm": {"correction": correction}, "tracking": tracking}, lines=reference.rollouts(model())
        ),
        tmp_path / "run",
    )
    ranks(1).run(train_here, config)
    assert metrics(run, "step") == [1] and (run / "checkpoints/step-000001").exists()
    assert "0.999" in read_lines(run / "warnings.jsonl")[0]["message"]
    first = next(run.glob("wandb/offline-*/*.wandb"))
    assert b"train/loss" in first.read_bytes() and b"all-seeds" in first.read_bytes()
    shutil.rmtree(run / "wandb")
    run = run.rename(tmp_path / "moved")
    ranks(1).run(train_here, config, f"run.dir={run}")
    assert next(run.glob("wandb/offline-*/*.wandb")).name == first.name
    assert metrics(run, "step") == [1, 2, 3] and len(read_lines(run / "warnings.jsonl")) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_reward_loss_and_time_left(terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    display = StepDisplay(10, 0)
    display.show(4, {"reward/mean": 0.5, "train/loss": -0.25, "time/step": 20.0})
    display.close()
    output = capsys.readouterr().out
    assert all(part in output for part in ("reward 0.500", "loss -0.2500", "0:02:00 left"))
    assert ("\x1b[" in output) == terminal


def test_a_filter_that_never_drops_a_group_is_noticed():
    config = Config.model_validate({"model": {"path": "any"}})
    assert list(health.new_warnings([{"rollout/dropped_groups": 0}] * 5, config, set())) == ["idle_filter"]
    assert not health.new_warnings([{"rollout/dropped_groups": count} for count in (0, 2, 0, 0, 0)], config, set())
