"""Rollout files as other programs write them."""

import json
from pathlib import Path

import pytest

from megatron_rl import InputError
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.data.rollout_format import read_line, unread_fields, write_line
from megatron_rl.models.families import read_architecture
from megatron_rl.runtime.files import read_lines
from tests.helpers.support import write_lines

TURN = {"prompt": [1], "response": [2, 3], "logprobs": [-1, -2.5], "reward": 1}


@pytest.mark.parametrize(
    ("line", "turn", "message"),
    [
        ({"step": 0}, {}, "step must be"),
        ({"group": None}, {}, "group must be"),
        ({"turns": []}, {}, "turns must be"),
        ({}, {"response": [2, 259]}, "token id 259"),
        ({}, {"prompt": []}, "prompt must be"),
        ({}, {"prompt": [1.5]}, "prompt must be"),
        ({}, {"prompt": [1] * 600}, "512 positions"),
        ({}, {"logprobs": [-1]}, "2 finite numbers"),
        ({}, {"logprobs": [-1, float("nan")]}, "2 finite numbers"),
        ({}, {"reward": float("inf")}, "reward must be"),
        ({}, {"logprobs": [-1, 0.9]}, r"turns\[0\].logprobs holds 0.9"),
        ({}, {"teacher_logprobs": [2, -1]}, "teacher_logprobs holds 2"),
        ({}, {"loss_mask": [1, 0]}, r"turns\[0\].loss_mask leaves tokens out"),
        ({}, {"weight": 0.0}, "weight leaves tokens out"),
        ({"keep": False}, {}, "keep leaves tokens out"),
        ({}, {"truncated": "yes"}, "truncated must be"),
        ({}, {"version": "3"}, "version must be"),
        ({}, {"reused": 0, "added": [4]}, "prompt twice"),
    ],
)
def test_a_malformed_rollout_is_refused_with_its_line(line, turn, message, model, tmp_path):
    good = {"step": 1, "group": 7, "turns": [TURN]}
    file = write_lines(tmp_path / "r.jsonl", [good, good | {"turns": [TURN | turn]} | line])
    with pytest.raises(InputError, match=f"r.jsonl:2: .*{message}"):
        RolloutFile(file, read_architecture(model()))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"token_versions": [3, 4]}, [3, 4]),
        ({"version": 3}, [3, 3]),
        ({"version": 4, "token_versions": [3, 4]}, "least of its token_versions"),
        ({"token_versions": [3]}, "must hold 2 whole numbers"),
        ({"token_versions": [3.5, 4]}, "must hold 2 whole numbers"),
    ],
)
def test_each_token_has_a_version(fields, expected, model):
    turn = {"prompt": [1], "response": [2, 3], "logprobs": [-1, -1], "reward": 0} | fields
    arguments = ({"step": 5, "group": 0, "turns": [turn]}, read_architecture(model()))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_line(*arguments)
        return
    _, again = read_line(json.loads(write_line(read_line(*arguments)[1], 5)), arguments[1])
    assert again.turns[0].versions.tolist() == expected


def test_rollouts_may_come_in_any_order_from_windows(model, tmp_path):
    lines = [
        json.dumps({"step": step, "group": group, "turns": [TURN], "note": 1})
        for step, group in ("2a", "1b", "2c")
        for step in [int(step)]
    ]
    (file := tmp_path / "r.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    rollouts = RolloutFile(file, read_architecture(model()))
    assert [[t.group for t in rollouts.read(step)] for step in (1, 2)] == [["b"], ["a", "c"]]
    with pytest.raises(InputError, match="no trajectory for step 3"):
        rollouts.require(range(1, 4), 1)


def test_each_ignored_field_is_named_once(model, tmp_path):
    good = {"step": 1, "group": 7, "turns": [TURN | {"logprobs": [1e-6, 0], "truncated": 1, "version": None}]}
    odd = good | {"turns": [TURN, TURN | {"teacher_logprob": [-1, -1], "loss_mask": [1, 1]}], "answer": 4, "id": "a"}
    rollouts = RolloutFile(file := write_lines(tmp_path / "r.jsonl", [good, odd, odd]), read_architecture(model()))
    assert rollouts.cautions == [
        f"{file}:2: id is ignored",
        f"{file}:2: turns[1].teacher_logprob is ignored; did you mean teacher_logprobs?",
        f"{file}:2: turns[1].loss_mask is ignored",
        f"{file}:2: answer, which is no str, is ignored",
    ]
    assert rollouts.read(1)[0].turns[0].truncated is True


def test_files_that_a_release_wrote_have_no_unread_field():
    files = list(Path(__file__).parents[1].glob("stored/**/rollouts.jsonl"))
    assert files and not [field for file in files for line in read_lines(file) for field in unread_fields(line)]
