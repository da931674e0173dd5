"""An episode is described by data."""

import dataclasses
import pickle

import pytest

from megatron_rl import Outcome
from megatron_rl.data.rollout_format import write_line
from megatron_rl.servers.routing import Affinity
from tests.helpers.stand_ins import answered
from tests.helpers.support import write_lines
from tests.helpers.templates import REASONING_AND_TOOLS, with_template

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
KINDS = {  # the environment's settings, and how many turns it plays
    "reward": ({}, 1),
    "environment": ({"name": "tests/helpers/agents.py:WithTools", "max_turns": 2}, 2),
    "agent": ({"agent": "tests/helpers/agents.py:uses_tools", "max_turns": 2, "workers": 1}, 2),
}


class Forgetful:
    """Changes its problem, as an environment may."""

    def __init__(self, problem):
        self.question = problem.row.pop("prompt")

    async def start(self):
        return self.question

    async def step(self, response):
        return Outcome(1.0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickled_spec_plays_to_the_same_trajectory(kind, with_service, model, tmp_path):
    async def play_twice(service):
        player = service.player
        running = player.start_group("g", [service.collector.prompts.at(0, 0, False)], 2, service.collector.sampling)
        group = await running.task
        specs = [pickle.loads(pickle.dumps(recorder.spec)) for recorder in running.recorders]
        return group.episodes, [await player.play(player.recorder(spec, Affinity())) for spec in specs]

    def reply(text, seed):
        return f"Done {seed}" if "tool_response" in text else f"{seed}{CALL}"

    def line(episode):
        return write_line(dataclasses.replace(episode.trajectory, notes={}), 1)  # its group adds the notes

    environment, turns = KINDS[kind]
    changes = {
        "model": {"path": with_template(model(), REASONING_AND_TOOLS, tmp_path / "model")},
        "data": {"train": write_lines(tmp_path / "one.jsonl", [{"prompt": f"Q{n}", "answer": 0} for n in range(4)])},
        "reward": {"fn": None, "workers": None} if environment else {},
        "rollout": {"max_new_tokens": 100},
        "environment": environment,
    }
    first, again = with_service(answered(reply, play_twice), changes, servers=1)
    assert [(episode.error, len(episode.trajectory.turns)) for episode in again] == [(None, turns)] * 2
    assert list(map(line, again)) == list(map(line, first))
    assert line(first[0]) != line(first[1])


def test_each_environment_gets_a_problem_of_its_own(with_service):
    changes = {"reward": {"fn": None, "workers": None}, "environment": {"name": f"{__name__}:Forgetful"}}
    batch = with_service(answered(lambda *_: "A"), changes, servers=1)
    assert len(batch.trajectories) == 12 and not batch.failures
