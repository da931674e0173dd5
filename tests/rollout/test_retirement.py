"""Prompts that have been solved are not sampled again."""

import asyncio
import json
import logging
from unittest import mock

import pytest

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.runtime.files import read_mapping
from tests.helpers.ranks import train_here
from tests.helpers.stand_ins import collect, sync
from tests.helpers.support import merged, metrics, read_lines, write_lines

ENVIRONMENT = """
from megatron_rl import Outcome

class Scripted:
    def __init__(self, problem):
        self.problem = problem

    async def start(self):
        return self.problem.prompt

    async def step(self, response):
        row = self.problem.row
        return Outcome(row["reward"] - (row["reward"] < 1) * response.tokens[0] / 1000, texts={"row": row["prompt"]})
"""


@pytest.fixture
def changes(tmp_path):
    def with_rewards(*sources, weight=None, **rollout):
        (tmp_path / "scripted.py").write_text(ENVIRONMENT)
        train = []
        for name, rewards in zip("ab", sources):
            rows = [{"prompt": f"{name}{index}", "reward": reward} for index, reward in enumerate(rewards)]
            train.append({"path": str(write_lines(tmp_path / f"{name}.jsonl", rows)), "weight": weight})
        return {
            "run": {"steps": 6},
            "data": {"train": train, "shuffle": False},
            "reward": {"fn": None, "workers": None},
            "environment": {"name": f"{tmp_path}/scripted.py:Scripted"},
            "rollout": {"prompts_per_step": 2, "retire_pass_rate": 0.9} | rollout,
        }

    return with_rewards


def steps(count):
    async def scenario(service, _):
        batches = []
        for step in range(1, count + 1):
            batches.append(await collect(service, step))
            await sync(service, step)
        return batches

    return scenario


def rows_of(batches):
    return " ".join(each.notes["texts"]["row"] for batch in batches for each in batch.trajectories[::3])


@pytest.fixture
def warnings():
    with mock.patch.object(logging.getLogger("megatron_rl"), "warning") as warning:
        yield lambda: [call[0][0] for call in warning.call_args_list]


def test_solved_prompts_leave_the_later_epochs(with_service, changes):
    batches = with_service(steps(4), changes([1, 0, 1, 0]))
    assert rows_of(batches) == "a0 a1 a2 a3 a1 a3 a1 a3"
    assert [batch.metrics["rollout/remaining_prompts"] for batch in batches] == [3, 2, 2, 2]
    assert [batch.metrics["rollout/epoch"] for batch in batches] == [0.5, 1, 2, 3]


def test_a_group_that_is_dropped_as_tied_retires_its_prompt_too(with_service, changes):
    batches = with_service(steps(2), changes([1, 0, 1, 0], drop_tied_groups=True))
    assert [batch.metrics["rollout/dropped_groups"] for batch in batches] == [2, 0]


def test_a_weighted_source_keeps_its_share(with_service, changes):
    batches = with_service(steps(5), changes([1, 0, 0], [0, 0], weight=1))
    assert rows_of(batches) == "a0 b0 a1 b1 a2 b0 a1 b1 a2 b0"


def test_when_too_few_are_left_all_come_back(with_service, changes, warnings):
    batches = with_service(steps(4), changes([1, 1, 1, 0]))
    assert rows_of(batches) == "a0 a1 a2 a3 a0 a1 a2 a3"
    assert sum("are sampled again" in warning for warning in warnings()) == 1


def test_a_shaped_score_above_1_retires_nothing(with_service, changes, warnings):
    batches = with_service(steps(3), changes([1.2, 1.5, 1.2, 1.5]))
    assert batches[-1].metrics["rollout/remaining_prompts"] == 4
    assert sum("do not say which episodes are right" in warning for warning in warnings()) == 1


def test_other_data_forgets_what_was_retired(with_service, changes):
    (first,) = with_service(steps(1), changes([1, 0, 0, 0]))
    (second,) = with_service(steps(1), changes([0, 0, 0, 0]), used=first.used_prompts)
    assert (first.used_prompts.retired.rows, second.used_prompts.retired.rows) == ([0], [])


def test_a_checkpoint_keeps_the_retired_prompts_and_notices_their_loss(live_config, changes, ranks, tmp_path):
    manifest = tmp_path / "run/checkpoints/step-000004/checkpoint.json"

    async def scenario():
        server = StandIn()
        attached = {"rollout": {"servers": [await server.start()], "max_logprob_gap": 100.0}}
        further = {"sync": {"method": "folder"}, "checkpoint": {"every": 2}}
        config = live_config(merged(changes([1, 0, 1, 0]), attached), further)
        try:
            for count in (2, 4):
                assert await asyncio.to_thread(ranks(1).run, train_here, config, f"run.steps={count}") == [None]
            manifest.write_text(json.dumps(read_mapping(manifest) | {"prompts_retired": None}))
            return await asyncio.to_thread(ranks(1).run, train_here, config)
        finally:
            await server.runner.cleanup()

    assert "other prompts_retired" in asyncio.run(scenario())[0]
    lines = read_lines(tmp_path / "run/rollouts.jsonl")
    assert " ".join(line["texts"]["row"] for line in lines[::3]) == "a0 a1 a2 a3 a1 a3 a1 a3"
    assert metrics(tmp_path / "run", "rollout/remaining_prompts") == [3, 2, 2, 2]
