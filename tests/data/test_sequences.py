"""Turns in memory, in a rollout file and merged into sequences: nothing is lost, and nothing is stored twice."""

import json
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.benchmarks.synthetic import TINY_CONFIG, random_episode
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.data.rollout_format import COLUMN_KEYS, read_line, write_line
from megatron_rl.data.sequence import merge_turns
from megatron_rl.models.families import parse_architecture
from tests.helpers.episodes import recorded, whole_turns
from tests.helpers.support import ROOT, write_lines

MODEL = parse_architecture(TINY_CONFIG)


def turns_of(trajectory):
    return [
        (prompt.tolist(), turn.response.tolist(), turn.columns["sampler_logprobs"].tolist())
        for prompt, turn in zip(trajectory.prompts(), trajectory.turns)
    ]


def turns_in(sequences):
    turns = []
    for sequence in sequences:
        places = sequence.split_by_turn(np.flatnonzero(sequence.mask))
        for place, logprobs in zip(places, sequence.split_by_turn(sequence["sampler_logprobs"])):
            turns.append((sequence.tokens[: place[0]].tolist(), sequence.tokens[place].tolist(), logprobs.tolist()))
    return turns


def old_line(turns):
    """As the first release wrote it, with every prompt in full."""
    records = [{"prompt": p, "response": r, "logprobs": logprobs, "reward": 0.5} for p, r, logprobs in turns]
    return {"step": 1, "group": "group", "turns": records}


@given(whole_turns())
def test_both_spellings_of_a_line_give_back_every_turn(turns):
    for line in (json.loads(write_line(recorded(turns), 1)), old_line(turns)):
        assert turns_of(read_line(line, MODEL)[1]) == turns


@given(whole_turns())
def test_a_turn_joins_the_sequence_before_it_exactly_when_it_extends_it(turns):
    sequences = merge_turns(recorded(turns), number=list(range(len(turns))))
    breaks = sum(after[0][: len(before[0] + before[1])] != before[0] + before[1] for before, after in pairwise(turns))
    assert turns_in(sequences) == turns and len(sequences) == 1 + breaks
    numbers = np.concatenate([sequence["number"] for sequence in sequences])
    assert numbers.tolist() == [number for number, (_, response, _) in enumerate(turns) for _ in response]
    assert sum(sequence.inputs_turn_by_turn for sequence in sequences) == sum(len(p + r) - 1 for p, r, _ in turns)


@given(whole_turns(), st.data())
def test_leaving_turns_out_changes_none_of_the_others(turns, data):
    for sequence in merge_turns(recorded(turns)):
        count = len(sequence.turn_lengths)
        chosen = data.draw(st.lists(st.booleans(), min_size=count, max_size=count).filter(any))
        smaller = sequence.only(np.array(chosen))
        assert turns_in([smaller]) == [turn for turn, stays in zip(turns_in([sequence]), chosen) if stays]
        assert smaller.mask[-1]


def test_an_episode_holds_and_writes_each_token_about_once():
    episode = random_episode(259, turns=100, tokens_per_turn=20)
    assert sum(len(turn.added) + len(turn.response) for turn in episode.turns) == 2000
    assert all(turn.added.base is None for turn in episode.turns)
    written = json.loads(write_line(episode, 1))["turns"]
    assert sum(len(turn.get(key, [])) for turn in written for key in ("prompt", "added", "response")) == 2000 + 120


def test_the_stored_long_episodes_read_the_same_in_both_spellings():
    whole, short = (RolloutFile(ROOT / f"tests/stored/episodes-{name}.jsonl", MODEL) for name in ("whole", "reused"))
    assert list(map(turns_of, whole.read(1))) == list(map(turns_of, short.read(1)))
    assert whole.digests(1) == short.digests(1) == {"rollouts": "c433446b4714c9b6"}


@pytest.mark.parametrize(
    ("second_turn", "message"),
    [
        ({"reused": 4, "added": [1]}, r"rollouts.jsonl:1: turns\[1\].reused must be a whole number from 0 to 3"),
        ({"reused": True, "added": [1]}, "reused must be a whole number"),
        ({"reused": 3}, "lacks added"),
        ({"reused": 0, "added": []}, "added must be a list of one or more token ids"),
        ({"reused": 3, "added": [259]}, "added holds token id 259"),
        ({"reused": 3, "added": [1] * 2046}, "2050 tokens, over the model's 2048 positions"),
        ({"prompt": [1], "teacher": [0.0]}, "give teacher in all turns or none"),
    ],
)
def test_a_bad_later_turn_is_named(second_turn, message, tmp_path):
    line = old_line([([1, 2], [3], [-1.0])])
    line["turns"].append({"response": [4], "logprobs": [-1.0], "reward": 0} | second_turn)
    with mock.patch.dict(COLUMN_KEYS, teacher="token_bonus"), pytest.raises(InputError, match=message):
        RolloutFile(write_lines(tmp_path / "rollouts.jsonl", [line]), MODEL)
