"""Columns with several values for each token, in memory and in rollout files."""

import base64
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.data.columns.ragged import Ragged, join_rows
from megatron_rl.data.columns.stored import decode_ragged, encode_ragged
from megatron_rl.data.columns.token_sets import KEPT, SET_COLUMNS
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.data.rollout_format import read_line, write_line
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import read_architecture
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import write_lines
from tests.helpers.token_sets import rollouts_with_sets

TURN = {"prompt": [1], "response": [2, 3], "logprobs": [-0.5, 0.0], "reward": 1.0, "kept_tokens": [[7, 2], [3]]}
TURN |= {"top_tokens": [[2, 7], [3]], "top_logprobs": [[-0.5, -0.94], [0.0]]}
TURN |= {"teacher_top_tokens": [[9, 8], [4, 5]], "teacher_top_logprobs": [[-1.0, -2.0], [-0.5, -3.0]]}
CENTERING = {"algorithm": {"loss_fn": "score_centering", "loss_fn_config": {"top_tokens": 4}}}


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=5), min_size=1, max_size=9), st.data())
def test_a_ragged_column_behaves_as_its_lists(rows, data):
    column = decode_ragged(rows, "rows", len(rows), np.int64)
    column = Ragged(column.values.astype(np.int32), column.lengths)
    cut, width = data.draw(st.integers(0, len(rows))), data.draw(st.integers(0, 6))
    stays = np.array([data.draw(st.booleans()) for _ in rows])
    assert join_rows([column[:cut], column[cut:].copy()]).tolist() == rows
    assert column[stays].tolist() == column[np.flatnonzero(stays)].tolist() == [r for r, s in zip(rows, stays) if s]
    assert column.select(column.values % 2 == 0).tolist() == [[x for x in row if x % 2 == 0] for row in rows]
    assert column.padded(width, -1).tolist() == [[*row, *[-1] * width][:width] for row in rows]
    assert decode_ragged(json.loads(json.dumps(encode_ragged(column))), "", len(rows), np.int64).tolist() == rows


def columns_of(turn, model):
    line = {"step": 1, "group": "g", "turns": [turn]}
    return read_line(line, read_architecture(model()), set(SET_COLUMNS) - {KEPT})[1].turns[0].columns


def test_a_written_line_is_compact_and_reads_the_same(model):
    architecture, line = read_architecture(model()), max(rollouts_with_sets(model()), key=lambda line: len(str(line)))
    wanted = set(SET_COLUMNS) - {KEPT}
    trajectory = read_line(line, architecture, wanted)[1]
    text = write_line(trajectory, 1)
    for lists, written in zip(line["turns"], json.loads(text)["turns"]):
        for key in lists.keys() & {"kept_tokens", "teacher_top_tokens", "teacher_top_logprobs"}:
            assert len(base64.b64decode(written[key]["base64"])) == 4 * sum(map(len, lists[key]))
    for turn, again in zip(trajectory.turns, read_line(json.loads(text), architecture, wanted)[1].turns, strict=True):
        assert {name: x.tobytes() for name, x in turn.columns.items()} == {
            n: x.tobytes() for n, x in again.columns.items()
        }


def test_top_tokens_in_another_order_or_without_a_chance_read_as_clean_ones(model):
    other = {
        "top_tokens": [[7, 2, 9], [3, 1, 0]],
        "top_logprobs": [[-0.94, -0.5, -math.inf], [0, -math.inf, -math.inf]],
    }
    clean, odd = (columns_of(turn, model) for turn in (TURN, TURN | other))
    assert [odd[name].tolist() for name in SET_COLUMNS] == [clean[name].tolist() for name in SET_COLUMNS]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kept_tokens": [[2]]}, r"kept_tokens must hold one list of token ids for each of the 2 response"),
        ({"kept_tokens": [2, 3]}, "one list of token ids"),
        ({"kept_tokens": [[2.5], [3]]}, "one list of token ids"),
        ({"kept_tokens": [[[2]], [[3]]]}, "one list of token ids"),
        ({"kept_tokens": [[2, 10**30], [3]]}, "one list of token ids"),
        ({"kept_tokens": "2 3"}, "one list of token ids"),
        ({"kept_tokens": {"dtype": "int32", "shape": [1], "base64": "AgAAAA==", "lengths": [2, -1]}}, "one list of"),
        ({"kept_tokens": {"dtype": "int32", "shape": [2, 1], "base64": "AgAAAA=="}}, "that many values in base64"),
        ({"kept_tokens": [[7], [3]]}, r"kept_tokens\[0\] lacks the token that was sampled there, 2"),
        ({"kept_tokens": [[7, 2], [3, -1]]}, "token id -1, .* leave out any padding"),
        ({"kept_tokens": [[7, 2], [3, 3]]}, r"kept_tokens\[1\] holds token id 3 twice"),
        ({"kept_tokens": [[2], [3]]}, "top_tokens gives a probability to a token that is not in"),
        ({"top_logprobs": None}, "has no top_logprobs"),
        ({"top_logprobs": [[-0.5], [0.0]]}, "one logprob for each id"),
        ({"top_logprobs": [[-1.5, -1.94], [0.0]]}, "give a sampled token different logprobs"),
        ({"teacher_top_tokens": [[9, 259], [4, 5]]}, "token id 259"),
        ({"teacher_top_logprobs": [[0.7, 0.2], [0.5, 0.1]]}, "give each probability's log"),
        ({"teacher_top_logprobs": [[-1, math.nan], [-1, -2]]}, "holds NaN"),
        ({"teacher_top_logprobs": [[-1, -2], [0, -0.1]]}, r"teacher_top_logprobs\[1\] has probabilities that sum to"),
    ],
)
def test_sets_that_cannot_be_right_are_refused(changes, words, model):
    with pytest.raises(InputError, match=rf"turns\[0\].*{words}"):
        columns_of(TURN | changes, model)


def test_top_tokens_that_the_job_does_not_use_may_have_any_form_and_are_named(model, tmp_path):
    turn = TURN | {"top_logprobs": [[{"token": "a"}]]}
    file = write_lines(tmp_path / "r.jsonl", [{"step": 1, "group": "g", "turns": [turn]}])
    rollouts = RolloutFile(file, read_architecture(model()))
    assert set(rollouts.read(1)[0].turns[0].columns) == {"sampler_logprobs", KEPT}
    assert "top_logprobs, top_tokens, which this loss" in rollouts.cautions[0]


def test_a_replay_says_what_its_file_lacks(replay_config, model):
    with pytest.raises(InputError, match=r"replay.jsonl:1: turns\[0\] has no top_tokens"):
        preflight(replay_config(CENTERING), [], 1)
    more = {"algorithm": {"distillation": {"coef": 1.0, "top_tokens": 6}}}
    with pytest.raises(InputError, match="top_tokens is 6, but no list in teacher_top_tokens .* more than 5"):
        preflight(replay_config(more, lines=rollouts_with_sets(model()), steps=1), [], 1)
    checked = preflight(replay_config({"rollout": {"top_p": 0.9}}, lines=reference.rollouts(model())), [], 1)
    assert any("has no kept_tokens" in caution for caution in checked.inspection.cautions)


def test_a_changed_set_stops_a_resume(replay_config, model, ranks, tmp_path):
    lines = rollouts_with_sets(model(), steps=2)
    config = replay_config({"checkpoint": {"every": 1}}, lines=lines, steps=1)
    assert ranks(1).run(train_here, config) == [None]
    turn = next(turn for line in lines for turn in line["turns"] if "kept_tokens" in turn)
    turn["kept_tokens"][0] = list(range(259))
    write_lines(tmp_path / "replay.jsonl", lines)
    assert "already trained have changed" in ranks(1).run(train_here, config, "run.steps=2")[0]
