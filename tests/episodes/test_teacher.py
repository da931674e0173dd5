"""Distillation against a stand-in teacher: ties, the token that ends a turn, and scores that cannot be right."""

import asyncio
import base64
import json
import shutil
import threading

import numpy as np
import pytest

from megatron_rl import InputError
from megatron_rl.job.preflight import preflight
from megatron_rl.layout.servers import teacher_devices
from megatron_rl.planning.cluster import Allocation
from megatron_rl.servers.replies import BadReply, read_scores
from megatron_rl.tools.serve_teachers import overrides_to_attach
from tests.helpers.stand_ins import Faulty, answered, collect
from tests.helpers.support import merged, write_lines

START, END = 257, 258  # the byte tokenizer's <|start|> and <|end|>
ONE_TURN = "megatron_rl.benchmarks.stand_in:OneTurn"


@pytest.fixture
def teacher(model):
    """Scores a token as its `logprobs` say, and any other -2. It has a loop of its own, to be up before the job."""
    stand_in, loop = Faulty(), asyncio.new_event_loop()
    stand_in.info, stand_in.logprobs = {"model_path": str(model())}, {}

    async def score(body):
        stand_in.served += 1
        tokens = body["input_ids"][body["logprob_start_len"] :]
        rows = [[stand_in.logprobs.get(token, -2.0), token, None] for token in tokens]
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": rows}
        if count := body.get("top_logprobs_num"):
            top = sorted(stand_in.logprobs, key=stand_in.logprobs.get, reverse=True)[:count]
            for part, row in (("idx", np.int32(top)), ("val", np.float32([stand_in.logprobs[token] for token in top]))):
                meta[f"input_top_logprobs_{part}_flat_b64"] = base64.b64encode(row.tobytes() * (len(rows) - 1)).decode()
            meta["input_top_logprobs_shape"] = [len(rows) - 1, count]
        return {"meta_info": meta}

    stand_in.generate = score
    url = loop.run_until_complete(stand_in.start())
    stand_in.changes = {"algorithm": {"distillation": {"coef": 1.0, "teacher": url}}}
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield stand_in
    asyncio.run_coroutine_threadsafe(stand_in.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize(
    ("tie_key", "trained"), [(None, ["p0", "p1", "p2", "p3"]), ("reward", ["p1", "p2", "p3", "p4"])]
)
def test_tied_groups_that_a_teacher_teaches_are_trained(tie_key, trained, with_service, teacher, tmp_path):
    def source(name, answers):
        return write_lines(tmp_path / f"{name}.jsonl", [{"prompt": name, "answer": answer} for answer in answers])

    reward = "tests/helpers/user_code.py:odd_prompts_tie"
    train = [{"path": source("scored", [1, 2]), "reward": reward}, source("chat", [0, 0, 0])]
    changes = {
        "data": {"train": train, "shuffle": False},
        "reward": {"fn": None},
        "rollout": {"drop_tied_groups": True, "tie_key": tie_key},
    }
    batch = with_service(lambda service, _: collect(service), merged(changes, teacher.changes))
    assert [trajectory.group for trajectory in batch.trajectories[::3]] == trained


@pytest.mark.parametrize("named_in", ["tokenizer_config.json", "generation_config.json", None])
def test_an_ending_is_scored_as_the_teacher_would_spell_it(named_in, with_service, teacher, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "teacher")
    if named_in:
        settings = json.loads((model() / "tokenizer_config.json").read_text()) | {"eos_token": "<|start|>"}
        (folder / named_in).write_text(json.dumps(settings if "tokenizer" in named_in else {"eos_token_id": [START]}))
    teacher.info, teacher.logprobs = {"model_path": str(folder)}, {END: -30.0, START: -0.25}
    changes = {
        "reward": {"fn": None, "workers": None},
        "environment": {"name": "tests/helpers/user_code.py:Chatter", "max_turns": 2},
    }
    batch = with_service(answered(lambda *_: "Hi"), merged(changes, teacher.changes))
    scores = {tuple(turn.columns["teacher_logprobs"]) for each in batch.trajectories for turn in each.turns}
    assert scores == {(-2, -2, -0.25 if named_in else -30)}
    assert teacher.served == 12 * (3 if named_in else 1)


def test_a_teachers_top_tokens_are_put_in_the_policys_terms(with_service, teacher, model, tmp_path):
    """Its own ending counts towards the policy's, and an id beyond the policy's vocabulary is left out."""
    folder = shutil.copytree(model(), tmp_path / "teacher")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [START]}))
    teacher.info = {"model_path": str(folder)}
    teacher.logprobs = dict(zip((65, START, 300, END, 66), np.log([0.3, 0.25, 0.2, 0.15, 0.1]).tolist()))
    changes = merged(teacher.changes, {"algorithm": {"distillation": {"top_tokens": 4}}})
    columns = with_service(answered(lambda *_: "Hi"), changes).trajectories[0].turns[0].columns
    assert columns["teacher_top_tokens"].tolist() == [[END, 65]] * 3
    assert np.exp(columns["teacher_top_logprobs"].values) == pytest.approx([0.4, 0.3] * 3)


URL = "http://127.0.0.1:9"


@pytest.fixture
def two_sources(live_config, tmp_path):
    rows = [{"prompt": "Go", "answer": 1, "data_source": name} for name in ("math", "openai/gsm8k")]
    data = {"data": {"train": write_lines(tmp_path / "mixed.jsonl", rows)}}
    return lambda **settings: live_config(data, {"algorithm": {"distillation": {"coef": 1.0} | settings}})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"by_source": {"math": URL}}, "names no teacher for openai/gsm8k"),
        ({"teacher": URL, "by_source": {"maths": URL}}, "no source called 'maths'; did you mean math"),
        ({"teacher": URL, "by_source": {"math": URL, "openai/gsm8k": URL}}, "would teach nothing"),
        ({"teacher": URL, "by_source": {"math": {"teacher": URL, "tensor": 2}}}, "math.tensor: has no effect"),
        ({"teacher": URL, "by_source": {"math": {"tensor": 2}}}, "math.teacher: is required"),
        ({"teacher": URL, "by_source": {"math": {"model": "x"}}}, "by_source: math: model: unknown key"),
        ({"teacher": URL, "by_source": {"math": 3}}, "math: must be a model, URLs, or a mapping"),
        ({"teacher": URL, "by_source": {"math": "http://me:word@127.0.0.1:1"}}, "math.teacher: .* no password"),
        ({"by_source": ["math"]}, "by_source: must be a valid dict"),
        ({"teacher": URL, "args": ["--quantization", "fp8"]}, "args: has no effect"),
        ({"teacher": "x", "args": ["--tp-size", 2]}, "--tp-size is set by the job; use tensor"),
        ({"teacher": "x", "args": ["--load-format", "dummy"]}, "would not load the teacher's weights"),
        ({"teacher": "x", "args": ["--dp-size", 2]}, "GPUs that are not the teacher's"),
        ({"coef": 0.0, "top_tokens": 8}, "top_tokens: has no effect"),
    ],
)
def test_teachers_that_make_no_sense_are_refused(settings, words, two_sources):
    with pytest.raises(InputError, match=words):
        preflight(two_sources(**settings), [], 1, read_data=settings.get("teacher") != "x")


def test_teachers_fill_their_nodes_from_the_last_gpu_and_equal_ones_are_served_once(two_sources):
    others = {"a": {"teacher": "big", "tensor": 2}, "b": "small", "c": {"teacher": "big", "node": 1}, "d": "small"}
    config = preflight(two_sources(teacher=URL, by_source=others), [], 1, read_data=False).config
    assert list(teacher_devices(config, 8, 5, 2).values()) == [range(6, 8), range(5, 6), range(7, 8)]
    with pytest.raises(InputError, match="b.teacher needs 1 GPU beside the 6 ranks .* gives 2 to other teachers"):
        teacher_devices(config, 8, 6, 2)
    with pytest.raises(InputError, match="c.node is 1, but teachers can take only 1 node"):
        teacher_devices(config, 8, 5, 1)


def test_teachers_on_nodes_of_their_own_are_checked_there_and_attached_by_url(two_sources):
    far = {"teacher": "big", "tensor": 8, "node": 1, "args": ["--quantization", "fp8"]}
    file = two_sources(teacher="small", tensor=2, by_source={"openai/gsm8k": far, "math": URL})

    def check(**nodes):
        return preflight(file, ["run.device=auto", "model.dtype=bfloat16"], None, False, allocation=Allocation(**nodes))

    config = check(nodes=4, teacher_nodes=2).config
    for nodes, words in (({"nodes": 4}, "TEACHER_NODES"), ({"nodes": 5, "teacher_nodes": 3}, "node: 2, so")):
        with pytest.raises(InputError, match=words):
            check(**nodes)
    attached = preflight(file, overrides_to_attach(config, ["one", "two"], 700), 1, False).config.algorithm.distillation
    urls = [attached.teacher_of(source).urls for source in ("any other", "openai/gsm8k", "math")]
    assert urls == [["http://one:700"], ["http://two:701"], [URL]]
    for hosts, port in ((["one", ""], 700), (["one", "http://two"], 700), (["one", "two"], 65535)):
        with pytest.raises(InputError, match="is no address"):
            overrides_to_attach(config, hosts, port)


def test_a_positive_score_is_refused_unless_it_is_rounding():
    def reply(logprob):
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": [[None, 3, None], [logprob, 7, None]]}
        return json.dumps({"meta_info": meta}).encode()

    assert read_scores(reply(1e-6), [7], 259).logprobs.tolist() == pytest.approx([1e-6])
    with pytest.raises(BadReply, match="positive logprob"):
        read_scores(reply(2.0), [7], 259)


def test_a_samplers_positive_logprob_is_never_trained_on(with_service):
    def scenario(service, servers):
        servers[0].faults = [{"output_token_logprobs": [[2.0, 1, None]]}]
        return collect(service)

    batch = with_service(scenario, {"reward": {"fn": None, "workers": None}, "environment": {"name": ONE_TURN}})
    assert {value for each in batch.trajectories for value in each.turns[0].columns["sampler_logprobs"]} == {-5.5}
