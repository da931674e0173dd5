"""`checkpoint.keep_best` is refused if the job never logs it, and taken if the job does."""

import pytest

from megatron_rl.job.preflight import preflight
from megatron_rl.runtime.errors import InputError
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, read_lines, write_lines

OWN_REWARD = {"reward": {"fn": f"{ROOT}/tests/helpers/user_code.py:letters"}}
SUPERVISED = {"data": {"supervised": True}}


@pytest.fixture
def config(live_config, tmp_path):
    """Two sources, to train on and to evaluate with four samples, under the math reward."""
    files = [
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {i}", "answer": str(i)} for i in range(3)])
        for name in ("aime", "amc")
    ]
    base = {"data": {"train": files, "eval": files}, "eval": {"samples_per_prompt": 4}, "reward": {"fn": "math"}}
    return lambda *changes: live_config(base, *changes)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("eval_reward", OWN_REWARD, "did you mean eval/reward"),
        ("pass@4", {}, "did you mean eval/pass@4"),
        ("eval/rewards", {}, "did you mean eval/reward"),
        ("reward/acc", {}, "never logs"),
        ("train/los", OWN_REWARD, "did you mean train/loss"),
        ("val/reward", OWN_REWARD, "did you mean eval/reward"),
        ("eval/pass@8", OWN_REWARD, "eval.samples_per_prompt is 4"),
        ("eval/aime/pass@3", {}, "pass@1, pass@2, pass@4"),
        ("eval/maj@2", {}, "maj@4"),
        ("eval/aim/pass@1", OWN_REWARD, "are aime, amc"),
        ("reward/aim/mean", OWN_REWARD, "are aime, amc"),
        ("eval/loss", {}, "use eval/reward"),
        ("critic/loss", {}, "algorithm.advantage: gae"),
        ("train/kl", {}, "algorithm.kl_penalty_coef"),
        ("reward/mean_sampled", OWN_REWARD, "rollout.drop_tied_groups"),
        ("loss/kl", {}, "never logs"),
        ("eval/aim/loss", SUPERVISED, "are aime, amc"),
        ("train/ratio_max", SUPERVISED, "data.supervised"),
    ],
)
def test_a_metric_that_is_never_logged_is_refused(name, changes, words, config):
    with pytest.raises(InputError, match=f"checkpoint.keep_best: .*{words}"):
        preflight(config(changes, {"checkpoint": {"keep_best": name}}), [], 1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("eval/aime/acc", OWN_REWARD),
        ("reward/fast@1/best", OWN_REWARD),
        ("loss/kl", {"algorithm": {"loss_fn": "examples/ideas/kl_loss.py:ppo_with_kl"}}),
    ],
)
def test_a_part_of_a_users_score_or_loss_may_have_any_name(name, changes, config):
    assert preflight(config(changes, {"checkpoint": {"keep_best": name}}), [], 1).config.checkpoint.keep_best == name


def test_the_copies_of_a_held_out_row_count_as_its_samples(config, tmp_path):
    rows = write_lines(tmp_path / "copies.jsonl", [{"prompt": f"Say {i}", "answer": str(i)} for i in (1, 2)] * 8)
    file = config({"data": {"eval": rows}, "eval": {"samples_per_prompt": 1}})
    assert preflight(file, ["checkpoint.keep_best=eval/copies/pass@8"], 1).task
    with pytest.raises(InputError, match="eval/pass@16 is never logged"):
        preflight(file, ["checkpoint.keep_best=eval/pass@16"], 1)


def assert_all_are_taken(file, run):
    names = {name for row in read_lines(run / "metrics.jsonl") for name in row} - {"step"}
    assert len(names) > 20
    for name in names:
        assert preflight(file, [f"checkpoint.keep_best={name}"], None).config.checkpoint.keep_best == name


@pytest.mark.extended
def test_all_that_a_live_run_logs_is_taken(config, sglang, model, ranks, tmp_path):
    rollout = {"servers": [sglang], "drop_tied_groups": True, "oversample": 0.5, "overlong_buffer_tokens": 2}
    rollout["max_sampling_rounds"] = 2
    file = config({"run": {"steps": 1}, "rollout": rollout, "algorithm": {"advantage": "gae", "kl_penalty_coef": 0.1}})
    assert ranks(1).run(train_here, file) == [None]
    assert_all_are_taken(file, tmp_path / "run")


@pytest.mark.slow
def test_all_that_a_supervised_run_logs_is_taken(config, ranks, tmp_path):
    file = config(SUPERVISED, {"run": {"steps": 1}})
    assert ranks(1).run(train_here, file) == [None]
    assert_all_are_taken(file, tmp_path / "run")


def test_all_that_a_stored_replay_logged_is_taken(monkeypatch):
    monkeypatch.chdir(folder := ROOT / "tests/stored/format-3-lora-critic-float32")
    assert_all_are_taken(folder / "config.yaml", folder / "run")
