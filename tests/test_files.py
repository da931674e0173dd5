"""Prompt files and rollout files."""

import csv
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_rl import InputError
from megatron_rl.config.architecture import read_architecture
from megatron_rl.config.schema import DataConfig
from megatron_rl.preflight import preflight
from megatron_rl.rollout.replay import RolloutFile
from megatron_rl.tasks.prompts import load_prompts
from support import write_lines

CLEAN = [("Add 1, 2", "3"), ("Halve\n5; é", "2.5")]
FORMS = {
    "clean.jsonl": '{"question": "Add 1, 2", "answer": "3"}\n{"question": "Halve\\n5; é", "answer": "2.5"}\n',
    "windows.JSONL": '\ufeff{"Question": "Add 1, 2", "ANSWER": 3.0}\r\n\r\n{"question": "Halve\\n5; é", "answer": 2.5}',
    "list.json": '\n [{"problem": "Add 1, 2", "label": 3},\n {"problem": "Halve\\n5; é", "label": 2.5}]\n',
    "lines.json": '{"input": "Add 1, 2", "label": 3}\n{"input": "Halve\\n5; é", "label": 2.5}\n',
    "clean.csv": 'prompt,answer\n"Add 1, 2",3\n"Halve\n5; é",2.5\n',
    "spreadsheet.csv": '\ufeffQuestion;\r\n;\r\n Question ;Answer\r\nAdd 1, 2;3\r\n;\r\n\r\n"Halve\r\n5; é";2.5\r\n',
    "tabs.tsv": 'My sums, 2024\nprompt\tanswer\t\nAdd 1, 2\t3\t\n"Halve\n5; é"\t2.5\n',
}


def pairs(file, **settings):
    prompts = load_prompts(file, DataConfig(**settings), needs_answer=True)
    return [(prompts[i].prompt, prompts[i].answer) for i in range(len(prompts))]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_prompts(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name].encode())
    assert pairs(tmp_path / name) == CLEAN


def test_parquet_messages_and_dotted_paths(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": messages, "reward_model": {"ground_truth": 10**18 + 1}, "deep": {"Text": ["Ho"]}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "d.parquet")
    assert pairs(file) == [(messages, "1000000000000000001")]
    assert pairs(file, prompt_key="deep.text.0")[0][0] == "Ho"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;"\n\t|é', min_size=1).filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_csv(tmp_path, texts, delimiter):
    with (file := tmp_path / "d.csv").open("w", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows([("prompt", "answer"), *((text, 1) for text in texts)])
    assert pairs(file) == [(text, "1") for text in texts]


GOOD = b'{"prompt": "a", "answer": 1}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", GOOD + b'\n\n{"prompt": "b"', "d.jsonl:3: not valid JSON"),
        ("d.jsonl", GOOD + b"\n[1]", "d.jsonl:2: a row must be"),
        ("d.jsonl", GOOD + b'\n{"answer": 1}', "d.jsonl:2: the row has no prompt"),
        ("d.jsonl", GOOD + b'\n{"prompt": " ", "answer": 1}', "d.jsonl:2: prompt must be"),
        ("d.jsonl", GOOD + b'\n{"prompt": "b", "answer": NaN}', "d.jsonl:2: answer must be"),
        ("d.jsonl", GOOD + b'\n{"prompt": [{"role": "user"}], "answer": 1}', "d.jsonl:2: each message"),
        ("d.jsonl", GOOD + b'\n{"prompt": "\\ud800", "answer": 1}', "d.jsonl:2: prompt holds half"),
        ("d.jsonl", GOOD + b'\n{"prompt": "\xe9"}', "d.jsonl:2: not UTF-8"),
        ("d.jsonl", GOOD + b'\n{"prompt": ' + b"[" * 100_000, "d.jsonl:2: not valid JSON"),
        ("d.jsonl", b'{"text": "a"}', "data.prompt_key"),
        ("d.jsonl", b"\n", "no rows"),
        ("d.json", b"[" + GOOD + b",\n" + GOOD + b"\n" + GOOD, "d.json:3: not valid JSON"),
        ("d.json", b"[" + GOOD + b',\n\n{"prompt": 5}]', "d.json:3: prompt must be"),
        ("d.csv", b"prompt,answer\na,1\nb,2,3\n", "d.csv:3: 3 cells"),
        ("d.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "d.csv:3: not valid CSV"),
        ("d.csv", b"prompt,Prompt\na,b\n", "same name"),
        ("d.parquet", b"nothing", "not a readable parquet"),
        ("d.txt", b"a", "must end in"),
    ],
    ids=range(18),
)
def test_a_malformed_row_is_refused_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path / name)


def test_long_prompts_are_counted_and_reported(live_config, tmp_path):
    file = write_lines(tmp_path / "long.jsonl", [{"prompt": "x" * length} for length in (5, 600, 400, 700)])
    checked = preflight(live_config({"data": {"train": file}}), [], 1)
    assert len(checked.task.train) == 2
    assert "2 of 4 prompts" in checked.inspection.cautions[0] and "long.jsonl:2" in checked.inspection.cautions[0]


def test_prompts_take_memory_in_proportion_to_the_file(tmp_path):
    file = write_lines(
        tmp_path / "d.jsonl", ({"prompt": f"What is {i} plus {i}?" * 3, "answer": i} for i in range(20_000))
    )
    tracemalloc.start()
    prompts = load_prompts(file, DataConfig())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(prompts) == 20_000 and peak < 2 * file.stat().st_size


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
    ],
)
def test_a_malformed_rollout_is_refused_with_its_line(line, turn, message, model, tmp_path):
    good = {"step": 1, "group": 7, "turns": [TURN]}
    file = write_lines(tmp_path / "r.jsonl", [good, good | {"turns": [TURN | turn]} | line])
    with pytest.raises(InputError, match=f"r.jsonl:2: .*{message}"):
        RolloutFile(file, read_architecture(model()))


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
