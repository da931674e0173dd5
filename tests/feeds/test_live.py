"""Jobs against a real SGLang server, which all of these share."""

import asyncio
import json
from itertools import pairwise

import pyarrow
import pyarrow.parquet
import pytest

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.cli import main
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.stand_ins import DIAGNOSES, sync_with_a_wrong_name
from tests.helpers.support import (
    ROOT,
    assert_same_weights,
    first_then_extended,
    logged_steps,
    metrics,
    read_lines,
    write_lines,
)


@pytest.fixture
def attached(live_config, sglang):
    return lambda changes=None: live_config({"rollout": {"servers": [sglang]}}, changes or {})


@pytest.mark.slow
def test_a_sync_from_tp2_pp2_gives_the_server_the_trainers_logprobs(attached, model, ranks, tmp_path):
    changes = {
        "parallel": {"tensor": 2, "pipeline": 2},
        "sync": {"bucket_mib": 0.01},
        "data": {"eval": tmp_path / "prompts.jsonl"},
    }
    ranks(8).run(train_here, attached(changes | {"eval": {"every": 2}, "train": {"skip_zero_gradient": False}}))
    run = tmp_path / "run"
    assert max(metrics(run, "rollout/logprob_gap")) < 1e-5
    assert metrics(run, "rollout/staleness") == [0, 0, 0]
    assert [row["step"] for row in read_lines(run / "metrics.jsonl") if "eval/reward" in row] == [0, 2, 3]
    # The match means something only if training moved the weights far enough to tell versions apart.
    turn = read_lines(run / "rollouts.jsonl")[-1]["turns"][0]
    untrained = reference.score(reference.load(model()), turn["prompt"], turn["response"], 0.8)[0]
    assert max(abs(a - b) for a, b in zip(untrained.tolist(), turn["logprobs"])) > 0.05
    assert not any(b"key-for-the-tests" in file.read_bytes() for file in run.rglob("*") if file.is_file())


@pytest.mark.slow
def test_one_seed_gives_one_run_through_a_resume_and_a_replay(attached, ranks, tmp_path):
    config = attached({"run": {"steps": 4}, "checkpoint": {"every": 3}})

    def run(name, *overrides):
        ranks(1).run(train_here, config, f"run.dir={tmp_path / name}", *overrides)
        lines = read_lines(tmp_path / name / "rollouts.jsonl")
        return [(line["step"], line["turns"][0]["prompt"], line["turns"][0]["response"]) for line in lines]

    whole = run("whole")
    run("resumed", "run.steps=3", "sync.method=folder")  # in the second epoch
    assert run("resumed") == whole
    assert run("replayed", f"rollout.replay={tmp_path}/whole/rollouts.jsonl") == whole
    assert run("other", "run.seed=1", "run.steps=1") != whole[:12]
    assert len({tuple(prompt) for _, prompt, _ in whole[:30]}) == 10
    for name in ("resumed", "replayed"):
        assert_same_weights(tmp_path / name / "hf", tmp_path / "whole/hf")
        assert main(["compare", str(tmp_path / name), str(tmp_path / "whole")]) == 0


def train_with_a_tensor_left_out(config, *overrides):
    in_a_whole_sync, in_a_sharded_one = sync_with_a_wrong_name()
    with in_a_whole_sync, in_a_sharded_one:
        return train_here(config, *overrides)


@pytest.mark.parametrize(
    ("staleness", "method"), [pytest.param(0, "broadcast", marks=pytest.mark.slow), (1, "broadcast"), (0, "sharded")]
)
def test_a_name_that_the_server_ignores_is_diagnosed(staleness, method, attached, ranks):
    config = attached({"optimizer": {"lr": 0.05}, "rollout": {"max_staleness": staleness}, "sync": {"method": method}})
    assert DIAGNOSES[method] in ranks(1).run(train_with_a_tensor_left_out, config)[0]


@pytest.mark.slow
@pytest.mark.parametrize("keep_cache", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_staleness_is_bounded_also_after_a_resume_and_lag_is_no_broken_sync(keep_cache, attached, ranks, tmp_path):
    rollout = {"max_staleness": 2, "keep_cache": keep_cache, "max_new_tokens": 24}
    config = attached({"rollout": rollout, "algorithm": {"old_logprobs": "rollout"}, "checkpoint": {"every": 4}})
    assert ranks(1).run(train_here, config, "run.steps=4") == ranks(1).run(train_here, config, "run.steps=7") == [None]
    lines = read_lines(tmp_path / "run/rollouts.jsonl")
    assert {line["step"] - 1 - line["turns"][0]["version"] for line in lines} == {0, 1, 2}
    assert [line["group"] for line in lines[::3]] == [f"p{i}" for i in range(28)]
    assert max(metrics(tmp_path / "run", "rollout/logprob_gap")) > 0.01


def test_the_last_step_is_saved_when_sampling_fails(attached, ranks, tmp_path):
    rows = [{"prompt": "Go", "answer": "fine" if index < 4 else "raise"} for index in range(8)]
    data = {"train": write_lines(tmp_path / "troubled.jsonl", rows), "shuffle": False}
    config = attached({"data": data, "reward": {"fn": f"{ROOT}/tests/helpers/user_code.py:troubled"}})
    assert "no such thing" in ranks(1).run(train_here, config)[0]
    assert metrics(tmp_path / "run", "step") == [1] and (tmp_path / "run/checkpoints/step-000001").exists()
    assert [failure["step"] for failure in read_lines(tmp_path / "run/failures.jsonl")] == [2] * 12


def test_three_turns_carry_the_sampled_ids_and_replay_exactly(attached, model, ranks, tmp_path):
    environment = {"name": f"{ROOT}/tests/helpers/user_code.py:Chatter", "max_turns": 3, "args": {"keep": 0.5}}
    config = attached(
        {
            "run": {"steps": 1},
            "reward": {"fn": None, "workers": None},
            "environment": environment,
            "algorithm": {"advantage": "trloo"},
        }
    )
    ranks(1).run(train_here, config)
    from transformers import AutoTokenizer

    policy, tokenizer = reference.load(model()), AutoTokenizer.from_pretrained(model())
    episodes = [line["turns"] for line in read_lines(tmp_path / "run/rollouts.jsonl")]
    assert {len(turns) for turns in episodes} == {3}
    assert any(tokenizer.encode(tokenizer.decode(turns[0]["response"])) != turns[0]["response"] for turns in episodes)
    assert {turn["keep"] for turns in episodes for turn in turns} == {True, False}
    for turns in episodes:
        for turn, following in pairwise(turns):
            carried = turn["prompt"] + turn["response"]
            assert following["prompt"][: len(carried)] == carried
            assert following["prompt"][len(carried) :].count(257) == 2  # the feedback's own <|start|> stays text
        for turn in turns:
            assert reference.score(policy, turn["prompt"], turn["response"], 0.8)[0].tolist() == pytest.approx(
                turn["logprobs"], abs=1e-4
            )
    assert metrics(tmp_path / "run", "rollout/logprob_gap")[0] < 1e-5
    ranks(1).run(train_here, config, f"run.dir={tmp_path / 'again'}", f"rollout.replay={tmp_path}/run/rollouts.jsonl")
    assert_same_weights(tmp_path / "again/hf", tmp_path / "run/hf")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", first_then_extended(["verl", "slime", "trl"]))
def test_other_trainers_files_and_rewards_train_unedited(trainer, attached, ranks, tmp_path):
    messages = [[{"role": "user", "content": f"Say {i}"}] for i in range(4)]
    if trainer == "verl":
        rows = [
            {"data_source": "s", "prompt": m, "reward_model": {"ground_truth": 5}, "extra_info": None} for m in messages
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "train.parquet")
        function, expected = "verl_score", {"reward/truth": 5}
    elif trainer == "slime":
        file = write_lines(
            tmp_path / "train.jsonl", [{"input": f"Say {i}", "label": 2, "metadata": {"level": 1}} for i in range(4)]
        )
        function, expected = "slime_reward", {"reward/label": 3}
    else:
        rows = [{"prompt": m, "solution": "x" if i else "skip"} for i, m in enumerate(messages)]
        (file := tmp_path / "train.json").write_text(json.dumps(rows))
        function, expected = "trl_reward", {"rollout/skipped_episodes": 3, "rollout/trajectories": 9}
    config = attached(
        {
            "run": {"steps": 1},
            "data": {"train": file},
            "reward": {"fn": f"{ROOT}/tests/helpers/user_code.py:{function}"},
        }
    )
    assert ranks(1).run(train_here, config) == [None]
    (row,) = metrics(tmp_path / "run")
    assert row["train/grad_norm"] > 0 and row.items() >= expected.items()


def test_a_server_with_other_weights_is_named_though_every_group_ties(live_config, sglang, ranks, tmp_path):
    async def scenario():
        impostor = StandIn()  # takes every sync, and makes its logprobs up
        url = await impostor.start()
        changes = {"rollout": {"servers": [sglang, url]}, "sync": {"method": "folder"}, "reward": {"fn": "math"}}
        try:
            return url, await asyncio.to_thread(ranks(2).run, train_here, live_config(changes))
        finally:
            await impostor.runner.cleanup()

    url, messages = asyncio.run(scenario())
    assert [f"the trainer and {url} hold different models" in message for message in messages] == [True, True]
    assert not logged_steps(tmp_path / "run")
