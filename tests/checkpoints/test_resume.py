"""A resume means what the user thinks, or is refused: changed settings, the best step and lost evaluations."""

import json
import shutil
from unittest import mock

import pytest

from megatron_rl.cli import main
from megatron_rl.runtime.errors import RolloutFailed
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import metrics, quick_servers, read_lines, weights, write_config, write_lines

SAVES = {"checkpoint": {"every": 1}}


@pytest.fixture
def launch(ranks):
    return lambda *arguments: ranks(1).run(train_here, *arguments)[0] or ""


@pytest.fixture
def supervised_config(model, tmp_path):
    def rows(name, count):
        lines = [{"prompt": f"{name} {number}", "completion": f"{number}"} for number in range(count)]
        return write_lines(tmp_path / f"{name}.jsonl", lines)

    def write(*changes):
        data = {"supervised": True, "train": rows("train", 16), "eval": rows("held", 2)}
        rows("other", 3)
        base = {"model": {"path": model()}, "data": data, "rollout": {"prompts_per_step": 2, "dump": True}}
        return write_config(tmp_path, base, SAVES, {"optimizer": {"lr": 0.01}}, *changes)

    return write


def best(tmp_path):
    return (tmp_path / "run/checkpoints/best").resolve().name


def forget_the_settings(checkpoint):
    """As the releases that did not record them saved it."""
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    del manifest["files"]["origin.json"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))


def test_more_steps_do_not_reshape_a_schedule_unasked(launch, replay_config, tmp_path):
    config = replay_config(SAVES | {"optimizer": {"schedule": "linear"}}, steps=4)
    assert not launch(config, "run.steps=2")
    assert "was to end at step 2" in launch(config) and main(["check", str(config)]) == 2
    forget_the_settings(tmp_path / "run/checkpoints/step-000002")
    assert "run.accept_changes=[schedule]" in launch(config)
    assert not launch(config, "run.steps=3", "optimizer.decay_steps=2")
    assert not launch(config, "run.accept_changes=[schedule]")
    assert metrics(tmp_path / "run", "train/lr") == pytest.approx([0.1, 0.05, 0, 0.025])


def test_a_critic_is_neither_dropped_nor_added_unasked(launch, replay_config):
    config, gae = replay_config(SAVES), "algorithm.advantage=gae"
    assert not launch(config, "run.steps=1", gae)
    assert "run.accept_changes=[critic]" in launch(config)
    assert not launch(config, "run.steps=2", "run.accept_changes=[critic]")
    assert "run.accept_changes=[critic]" in launch(config, gae)


def test_turning_keep_best_on_chooses_among_the_saved_steps(launch, replay_config, model, tmp_path):
    lines = reference.rollouts(model(), steps=4)
    for line in lines:
        line["metrics"] = {"right": [1, 3, 2, 0][line["step"] - 1]}
    config, keep_best = replay_config(SAVES, lines=lines, steps=4), "checkpoint.keep_best=reward/right"
    assert not launch(config, "run.steps=3")
    assert "run.accept_changes=[best]" in launch(config, keep_best)
    assert not launch(config, keep_best, "run.steps=3", "run.accept_changes=[best]")
    assert not launch(config, keep_best, "checkpoint.keep=1")
    assert best(tmp_path) == "step-000002" and (tmp_path / "run/checkpoints/step-000002").exists()


def test_an_adapter_is_kept_when_the_merged_export_is_gone(launch, replay_config, tmp_path):
    config, run = replay_config(SAVES | {"model": {"lora": {"rank": 2}}}), tmp_path / "run"
    assert not launch(config, "run.steps=1")
    first = weights(run / "adapter")
    shutil.rmtree(run / "hf")
    assert not launch(config)
    kept = weights(run / "adapter-step-000001")
    assert kept and all(tensor.equal(kept[name]) for name, tensor in first.items())
    assert "did not start from this adapter" in launch(config, f"model.lora.init={run}/adapter-step-000001")
    shutil.rmtree(run / "hf")
    shutil.rmtree(run / "checkpoints")
    assert "finished run with no checkpoint" in launch(config)


@pytest.mark.slow
def test_an_epoch_has_every_row_once_whatever_changes(launch, supervised_config, tmp_path):
    config, run = supervised_config({"run": {"epochs": 1}, "data": {"eval": None}}), tmp_path / "run"
    assert not launch(config, "run.steps=2")
    for change in ("data.shuffle=false", "run.seed=1"):
        assert "run.accept_changes=[data]" in launch(config, change)
    assert not launch(config, "rollout.prompts_per_step=6")
    rows = [str(line["turns"]) for line in read_lines(run / "rollouts.jsonl")]
    assert len(rows) == len(set(rows)) == 16 and metrics(run, "step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_other_held_out_rows_never_cost_the_best_checkpoint(launch, supervised_config, tmp_path):
    settings = {"keep_best": "eval/loss", "keep": 1}
    config, other = supervised_config({"checkpoint": settings}), f"data.eval={tmp_path}/other.jsonl"
    assert not launch(config, "run.steps=1")
    assert "run.accept_changes=[best]" in launch(config, "run.steps=2", other)
    assert not launch(config, "run.steps=2", other, "run.accept_changes=[best]")
    assert best(tmp_path) == "step-000002"
    assert (tmp_path / "run/checkpoints/best-until-step-1/checkpoint.json").exists()


def train_until_evaluated(config, error):
    """Returns the checkpoints that there are when the evaluation begins."""
    from megatron_rl.feeds.supervised import SupervisedFeed

    seen = []

    def evaluate(_):
        seen.extend(path.name for path in config.with_name("run").glob("checkpoints/*"))
        raise error

    with mock.patch.object(SupervisedFeed, "evaluate", evaluate):
        assert train_here(config) == str(error)
    return seen


@pytest.mark.slow
def test_a_step_is_saved_before_its_evaluation_which_a_resume_makes_up(launch, ranks, supervised_config, tmp_path):
    changes = {"run": {"steps": 2}, "eval": {"before_training": False}, "checkpoint": {"keep_best": "eval/loss"}}
    config, run = supervised_config(changes), tmp_path / "run"
    (saved,) = ranks(1).run(train_until_evaluated, config, RolloutFailed("the judge is down"))
    assert "step-000002" in saved
    assert not launch(config)
    first, second = metrics(run)
    assert second["eval/loss"] > 0 and second.keys() >= first.keys() and best(tmp_path) == "step-000002"


SIGNALS_IN_STEP_2 = """
import os, signal, time
from pathlib import Path

import psutil

def reward(response, run):
    if Path(run, "metrics.jsonl").exists():
        os.kill(psutil.Process().parent().ppid(), signal.SIGTERM)
        while not Path(run, "checkpoints/step-000001").exists():
            time.sleep(0.1)
    return float(len(response))
"""


@pytest.mark.slow
def test_sigterm_saves_the_last_whole_step_without_waiting_for_rollouts(launch, live_config, tmp_path):
    (tmp_path / "reward.py").write_text(SIGNALS_IN_STEP_2)
    reward = {"fn": f"{tmp_path}/reward.py:reward", "args": {"run": tmp_path / "run"}, "timeout_seconds": 20}
    rollout = {"colocate": True, "prompts_per_step": 1, "max_logprob_gap": 1e-3}
    assert not launch(live_config({"reward": reward, "rollout": rollout}, quick_servers()))
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-000001", "step-000002"]


def test_a_resume_in_another_dtype_goes_on_from_the_master_weights(launch, replay_config, tmp_path):
    config = replay_config(SAVES | {"optimizer": {"lr": 1e-3}})
    assert not launch(config, "run.steps=1")
    trained = weights(tmp_path / "run/hf")
    assert not launch(config, "run.steps=2", "optimizer.lr=0", "model.dtype=bfloat16")
    assert not launch(config, "optimizer.lr=0")
    assert [name for name, tensor in weights(tmp_path / "run/hf").items() if not tensor.equal(trained[name])] == []
