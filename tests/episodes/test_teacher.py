"""Distillation against a stand-in teacher: ties, the token that ends a turn, and scores that cannot be right."""

import asyncio
import json
import shutil
import threading

import pytest

from megatron_rl.servers.replies import BadReply, read_scores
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
        return {"meta_info": {"finish_reason": {"type": "length"}, "input_token_logprobs": rows}}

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


def test_a_positive_score_is_refused_unless_it_is_rounding():
    def reply(logprob):
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": [[None, 3, None], [logprob, 7, None]]}
        return json.dumps({"meta_info": meta}).encode()

    assert read_scores(reply(1e-6), [7], 259).tolist() == pytest.approx([1e-6])
    with pytest.raises(BadReply, match="positive logprob"):
        read_scores(reply(2.0), [7], 259)


def test_a_samplers_positive_logprob_is_never_trained_on(with_service):
    def scenario(service, servers):
        servers[0].faults = [{"output_token_logprobs": [[2.0, 1, None]]}]
        return collect(service)

    batch = with_service(scenario, {"reward": {"fn": None, "workers": None}, "environment": {"name": ONE_TURN}})
    assert {value for each in batch.trajectories for value in each.turns[0].columns["sampler_logprobs"]} == {-5.5}
