"""Routes in trajectories, rollout files, sequences and microbatches."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.data.columns.routes import ROUTES, checked_routes
from megatron_rl.data.columns.stored import decode_array, encode_array
from megatron_rl.data.microbatch import build_microbatch
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.data.rollout_format import read_line, write_line
from megatron_rl.data.sequence import merge_turns
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import parse_architecture
from tests.helpers import reference
from tests.helpers.episodes import visible_slots, whole_turns
from tests.helpers.routes import made_up_routes
from tests.helpers.support import ROOT, write_lines

MODEL = parse_architecture(reference.SHAPE | reference.MOE)


def as_line(turns, variants):
    records = [
        {
            "prompt": p,
            "response": r,
            "logprobs": logprobs,
            "reward": 0,
            "routed_experts": made_up_routes(p + r, *variant),
        }
        for (p, r, logprobs), variant in zip(turns, variants)
    ]
    return {"step": 1, "group": "g", "turns": records}


VARIANTS = st.lists(st.tuples(st.sampled_from([0, 0, 1]), st.integers(0, 12)), min_size=7, max_size=7)
LINES = st.builds(as_line, whole_turns(), VARIANTS)


def histories(sequences):
    """For each target, the tokens up to it and the routes of those before it."""
    return [
        (sequence.tokens[: place + 1].tolist(), sequence.input_columns[ROUTES][:place].tolist())
        for sequence in sequences
        for place in np.flatnonzero(sequence.mask)
    ]


@given(LINES)
def test_every_target_keeps_the_routes_of_its_own_turn(line):
    expected = [
        ((turn["prompt"] + turn["response"])[: place + 1], np.sort(turn["routed_experts"])[:place].tolist())
        for turn in line["turns"]
        for place in range(len(turn["prompt"]), len(turn["prompt"]) + len(turn["response"]))
    ]
    trajectory = read_line(line, MODEL, [ROUTES])[1]
    written_and_read = read_line(json.loads(write_line(trajectory, 1)), MODEL, [ROUTES])[1]
    assert histories(merge_turns(trajectory)) == histories(merge_turns(written_and_read)) == expected
    first = merge_turns(trajectory)[0]
    only_the_first_turn = first.only(np.arange(len(first.turn_lengths)) == 0)
    assert len(only_the_first_turn.input_columns[ROUTES]) == len(only_the_first_turn.inputs)


@given(st.lists(LINES, min_size=1, max_size=3), st.sampled_from([1, 2, 3]))
def test_a_prefix_is_shared_only_as_far_as_its_routes_agree(lines, context):
    sequences = [sequence for line in lines for sequence in merge_turns(read_line(line, MODEL, [ROUTES])[1])]
    parts = [build_microbatch(sequences, True, 4, context, rank) for rank in range(context)]
    routes = [row for part in parts for row in (part.input_columns[ROUTES].tolist() + [None] * 999)[: len(part.tokens)]]
    expected = histories(parts[0].sequences)
    for part in parts:
        visible = visible_slots(part)
        for row, place in zip(part.rows, part.held):
            assert [routes[slot] for slot in visible[row]] == expected[place][1]


def test_turns_whose_routes_agree_merge_and_store_each_route_once():
    turns = [([1] * (4 * number + 2), [1, 1], [0.0, 0.0]) for number in range(20)]
    trajectory = read_line(as_line(turns, [(0, 0)] * 20), MODEL, [ROUTES])[1]
    assert len(merge_turns(trajectory)) == 1
    assert sum(turn.input_columns[ROUTES].nbytes for turn in trajectory.turns) == 79 * 4 * 2


def test_over_256_experts_take_two_bytes():
    model = parse_architecture(reference.SHAPE | reference.MOE | {"num_experts": 384})
    routes = checked_routes(decode_array([[[383, 255]] * 4], "routes"), "routes", model)
    assert routes.itemsize == 2 and decode_array(encode_array(routes), "routes").tolist() == [[[255, 383]] * 4]


def test_the_stored_routes_read_the_same_in_both_spellings():
    files = [RolloutFile(ROOT / f"tests/stored/routes-{name}.jsonl", MODEL, [ROUTES]) for name in ("lists", "compact")]
    nested, compact = (histories(merge_turns(file.read(1)[0])) for file in files)
    assert nested == compact
    assert (
        files[0].digests(1)
        == files[1].digests(1)
        == {"rollouts": "cfee74e60937d4c2", "rollouts/routes": "9a3cbfcb16c733d2"}
    )


GOOD = [[0, 1]] * 4


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, r"rollouts.jsonl:1: turns\[0\] has no routed_experts.*set algorithm.replay_routes to false"),
        ([GOOD], "has 1 positions, and needs 2"),
        ([GOOD] * 3, "has 3 positions, and needs 2"),
        ([GOOD[:3]] * 2, r"4 expert layers of 2 whole numbers, but has the shape \[2, 3, 2\]"),
        ([GOOD, GOOD[:3]], "evenly nested lists"),
        ([[[0, 1.5]] * 4] * 2, "whole numbers"),
        ([[[0, 4]] * 4] * 2, "from 0 to 3"),
        ([[[-256, 1]] * 4] * 2, "from 0 to 3"),
        ([[[1, 1]] * 4] * 2, "same expert twice"),
        ("AAEAAQ==", "whole numbers"),
        ({"dtype": "uint8", "shape": [2, 4, 2], "base64": "AAE="}, "that many values"),
        ({"dtype": "object", "shape": [0, 4, 2], "base64": ""}, "uint8, int16, int32"),
    ],
)
def test_bad_routes_are_refused_with_their_line(routes, message, tmp_path):
    turn = {"prompt": [1, 2], "response": [3], "logprobs": [-1.0], "reward": 0, "routed_experts": routes}
    file = write_lines(tmp_path / "rollouts.jsonl", [{"step": 1, "group": "g", "turns": [turn]}])
    with pytest.raises(InputError, match=message):
        RolloutFile(file, MODEL, [ROUTES])
    assert RolloutFile(file, MODEL).unwanted == {ROUTES}  # as in releases that knew no routes, it still opens without


def test_routes_that_are_not_used_are_warned_of_and_a_dense_model_is_refused(replay_config):
    line = as_line([([1], [2], [0.0])], [(0, 0)])
    config = replay_config({"algorithm": {"minibatches": 1}}, "qwen3-moe", [line], steps=1)
    assert "only algorithm.replay_routes uses" in preflight(config, [], 1).inspection.cautions[0]
    with pytest.raises(InputError, match="algorithm.replay_routes.*llama model has no experts"):
        preflight(replay_config({"algorithm": {"replay_routes": True}}), [], 1)
