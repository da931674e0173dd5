"""The rows that each file format gives, before any column has a meaning."""

import csv
import json
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from megatron_rl import InputError
from megatron_rl.prompts.columns import ClassLabel, as_text, is_filled
from megatron_rl.prompts.files import csv_rows, long_lines
from megatron_rl.prompts.files.rows import read_rows
from megatron_rl.prompts.reshaping import RowMap
from tests.helpers.support import write_lines


def rows(file, names=("prompt",)):
    return [row for _, row in read_rows(file, names)]


@pytest.fixture
def text_rows(tmp_path):
    def read(text, name="d.csv", names=("prompt",)):
        (tmp_path / name).write_bytes(text.encode())
        return rows(tmp_path / name, names)

    return read


@pytest.fixture(params=["parquet", "stream", "file"])
def stored(request, tmp_path):
    def read(table, features=None):
        table = pa.table(table)
        if features:
            table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        if request.param == "parquet":
            pyarrow.parquet.write_table(table, file := tmp_path / "d.parquet")
        else:
            with getattr(pa.ipc, f"new_{request.param}")(file := tmp_path / "d.arrow", table.schema) as writer:
                writer.write_table(table)
        return rows(file)

    return read


def test_what_datasets_stores_as_json_arrives_as_from_jsonl(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"path": "a/b"}}]}
    written = [
        {"messages": [{"role": "user", "content": "é"}], "answer": 2, "info": {"n": 1, "x": [1, "a"]}},
        {"messages": [call], "answer": "3/4", "info": {"n": 2, "x": {"y": None}}},
        {"messages": [], "answer": None, "info": None},
    ]
    source = write_lines(tmp_path / "d.jsonl", written)
    dataset = datasets.Dataset.from_json(str(source), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "d.parquet")
    dataset.select([2, 0]).save_to_disk(tmp_path / "saved")
    assert rows(tmp_path / "d.parquet") == rows(next(tmp_path.glob("cache/**/*.arrow"))) == written
    assert rows(next(tmp_path.glob("saved/*.arrow"))) == [written[2], written[0]]


TEXT, JSON = pa.string(), {"_type": "Json"}
MIXED = pa.StructArray.from_arrays([pa.array(["[1]"], pa.json_()), pa.array([0.1], pa.float32())], ["a", "b"])


@pytest.mark.parametrize(
    ("column", "feature", "value"),
    [
        (pa.ListArray.from_arrays([0, 1], MIXED), None, [{"a": [1], "b": 0.1}]),
        (pa.MapArray.from_arrays([0, 1], ["k"], MIXED), None, {"k": {"a": [1], "b": 0.1}}),
        (pa.array(['"3\\/4"'], pa.large_string()), JSON, "3/4"),
        (pa.array(["7"]).dictionary_encode(), JSON, 7),
        (
            pa.array([[{"a": "1", "b": "1"}, None]]),
            {"_type": "List", "feature": {"a": JSON}},
            [{"a": 1, "b": "1"}, None],
        ),
        (pa.array([{"a": ["1", None]}]), {"_type": "Sequence", "feature": {"a": JSON}}, {"a": [1, None]}),
        (pa.array([["1"]]), [JSON], [1]),
        (pa.array([5]), JSON, 5),
        (pa.array(["yes"]), {"_type": "ClassLabel", "names": ["no", "yes"]}, "yes"),
        (pa.array(["[1]"], pa.string_view()), None, "[1]"),
        (pa.array([[0.1]], pa.list_view(pa.float32())), None, [0.1]),
        (pa.array([[np.float16(0.1), np.float16(4112)]], pa.list_(pa.float16())), None, [0.1, 4112]),
        (pa.array([b"bytes"]), None, b"bytes"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_values_arrive_as_they_were_stored(column, feature, value, stored):
    assert stored({"prompt": ["a"], "x": column}, {"x": feature}) == [{"prompt": "a", "x": value}]


def test_a_writer_that_marks_no_text_still_gives_text(stored):
    assert stored({"prompt": [[{"content": "é".encode()}]]}) == [{"prompt": [{"content": "é"}]}]


def test_a_class_label_is_its_number_in_a_row_and_its_name_as_an_answer(stored):
    read = stored({"label": [1, 0, -1]}, {"label": {"_type": "ClassLabel", "names": ["10", "7"]}})
    labels = [row["label"] for row in pickle.loads(pickle.dumps(read))]
    assert json.dumps(labels) == "[1, 0, -1]"
    assert [as_text(label) for label in labels if is_filled(label)] == ["7", "10"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table([["a"], ["b"]], names=["x", "x"]), "two columns have the name x"),
        ({"x": pa.array(["1", "2", "{"], pa.json_())}, "row 3: column x"),
        ({"x": pa.array([[], [("k", "a"), ("k", "b")]], pa.map_(TEXT, TEXT))}, "row 2: column x .*two values"),
    ],
)
def test_an_arrow_value_that_would_be_lost_is_refused(table, message, stored):
    with pytest.raises(InputError, match=message):
        stored(table)


def test_a_json_key_may_repeat_only_with_its_value(text_rows):
    assert text_rows('{"a": 1, "a": 1}', "d.jsonl") == [{"a": 1}]
    with pytest.raises(InputError, match="d.jsonl:2: the key 'role' has two values"):
        text_rows('{}\n{"messages": [{"role": "user", "role": "assistant"}]}', "d.jsonl")
    with pytest.raises(InputError, match="d.json: the key 'a' has two values, 1 and 2"):
        text_rows('[{"a": 1, "a": 2}]', "d.json")
    with pytest.raises(InputError, match="d.jsonl:1: not valid JSON .Extra data"):
        text_rows('{"a": 1} {"a": 2}', "d.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        "q,a\nAdd 1,2\n",
        "Sums, week 3\nq;a\nAdd 1;2\n",
        "Sums, week 3\n\nq,a\nAdd 1,2\n",
        "Sums,,\nby,me,\n,q,a\n0,Add 1,2\n",
        "Sums\n\nq\ta\n\nAdd 1\t2\n",
        "q|a|\nAdd 1|2|\n",
    ],
)
def test_a_header_of_unknown_names_is_found_by_its_shape(text, text_rows):
    assert text_rows(text, names=None) == [{"q": "Add 1", "a": "2"}]


def test_shape_tells_one_column_from_no_header(text_rows):
    assert text_rows('text\n"Add 1, 2"\nHalve 4\n', names=None) == [{"text": "Add 1, 2"}, {"text": "Halve 4"}]
    with pytest.raises(InputError, match="d.csv:1: expected a header"):
        text_rows("Add 1,2\nAdd 2,3\n", names=None)


@pytest.mark.parametrize(
    "total",
    [
        ",Total,41",
        "TOTAL:,,41",
        "Grand Total,,",
        "Sum,41",
        '3,Summe,"1.041,5"',
        ",Total (2 questions),41",
        "Total,2 questions,=SUM(C2:C3)",
        ",,=SUM(C2:C3)",
        ",Total,41\n,Average,20.5\n,,\n",
        ",Total,41\nid,prompt,answer",
    ],
)
def test_a_total_row_is_left_out_with_a_warning(total, text_rows, caplog):
    read = text_rows(f"id,prompt,answer\n1,a,40\n2,b,1\n{total}")
    assert [row["prompt"] for row in read] == ["a", "b"]
    assert "d.csv:4: " in caplog.text and "total row" in caplog.text


def test_subtotals_and_the_total_that_pandas_writes_are_left_out(text_rows, caplog):
    assert len(text_rows("prompt,answer\nAdd 1,1\nSubtotal,1\nAdd 2,2\nTotal,3\n")) == 2
    assert "d.csv:3: " in caplog.text and "[5]" in caplog.text
    assert len(text_rows(",prompt,answer\n0,a,1\n1,b,2\nTotal,ab,3\n")) == 2


@pytest.mark.parametrize(
    "last", ["Total of 3 and 4,7", "Sum,Summe", "Sum 3 4,7", "What is 3+4 called?,Sum", '"=SUM(1,2)",3', "sum,3\ncat,3"]
)
def test_a_prompt_that_resembles_a_total_is_kept(last, text_rows, caplog):
    assert len(text_rows(f"prompt,answer\nant,3\n{last}\n")) == 1 + len(last.splitlines())
    assert not caplog.text


def test_text_in_a_column_without_a_name_is_reported(text_rows, caplog):
    text_rows(",prompt,,answer\n0,a,,1\n")
    assert not caplog.text
    assert text_rows(",prompt,,answer\n0,a,,1\n1,b,hint,2\n")[1] == {"prompt": "b", "answer": "2"}
    assert "d.csv:3: 'hint' is not read" in caplog.text


@pytest.mark.parametrize(("name", "line"), [("d.jsonl", '{"prompt": "%s"}'), ("d.csv", "prompt%s")])
def test_a_line_over_the_limit_is_refused(name, line, text_rows, monkeypatch):
    monkeypatch.setattr(long_lines, "MAX_LINE_BYTES", 100)
    start = f"{line % ''}\n" * 30
    fitting = "x" * (100 - len(line % ""))
    assert fitting in text_rows(start + line % fitting + "\n", name)[-1]["prompt"]
    with pytest.raises(InputError, match=f"{name}:31: the line has more than"):
        text_rows(start + line % (fitting + "x"), name)


def test_quotes_that_never_close_are_followed_once(text_rows, monkeypatch):
    taken = []
    reader = csv.reader
    monkeypatch.setattr(
        csv_rows.csv, "reader", lambda lines, **dialect: reader((taken.append(1) or line for line in lines), **dialect)
    )
    assert text_rows("prompt\tanswer\n" + '5"\t"six\n' * 300, "d.tsv") == [{"prompt": '5"', "answer": '"six'}] * 300
    assert len(taken) < 3 * 300


@pytest.mark.parametrize(("cells", "read"), [(["7", "3,142"], ["7", "3,142"]), (["2,5", "1.234"], ["2.5", "1.234"])])
def test_a_number_between_semicolons_that_has_two_readings_is_reported(cells, read, text_rows, caplog):
    assert [row["n"] for row in text_rows("prompt;n\na;{}\nb;{}\n".format(*cells))] == read
    assert f"d.csv:3: {cells[1]} in n is left as it is" in caplog.text


def test_a_class_label_keeps_its_name_through_data_map():
    assert as_text(RowMap("copy:copy")({"label": ClassLabel(1, "yes")})["label"]) == "yes"
