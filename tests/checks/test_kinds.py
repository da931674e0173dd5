"""A new kind of job needs only its row in config/kinds.py to be checked and planned."""

import json

import pytest

from megatron_rl.checks.inspection import inspect_config
from megatron_rl.cli import main
from megatron_rl.config import schema
from megatron_rl.config.kinds import OTHER_KINDS, JobKind
from tests.helpers.support import write_config

KEY = "train.head_chunk_tokens"  # stands for the new kind's own key


@pytest.fixture(params=[True, False], ids=["with a sampler", "without"])
def new_kind(request, monkeypatch, model, tmp_path):
    """The config of such a job, which has neither data nor a reward."""
    kind = JobKind("synthetic", KEY, "nothing", samples=False, has_sampler=request.param)
    monkeypatch.setattr(schema, "OTHER_KINDS", (*OTHER_KINDS, kind))
    return write_config(tmp_path, {"model": {"path": model()}, "train": {"head_chunk_tokens": 64}})


def test_it_needs_no_data_no_reward_and_no_servers(new_kind):
    inspection = inspect_config(new_kind, [])
    assert inspection.config.kind.name == "synthetic"
    assert inspection.problems == [] and not inspection.config.needs_servers


def test_it_is_planned_with_every_gpu_for_the_trainer(new_kind, capsys):
    arguments = ["run.device=cuda", "model.dtype=bfloat16", "--prompt-tokens", "16", "--gpus-per-node", "2", "--json"]
    assert main(["plan", str(new_kind), *arguments]) == 0
    assert {plan["ranks"] for plan in json.loads(capsys.readouterr().out)["plans"]} == {2}


@pytest.mark.parametrize(
    ("override", "reads"), [("data.supervised=true", "data.train"), ("rollout.replay=x", "a file")]
)
def test_it_is_refused_beside_another_kind(new_kind, override, reads):
    key = override.partition("=")[0]
    problem = f"command line: {key}: reads {reads}, and {KEY} nothing; remove one"
    assert problem in inspect_config(new_kind, [override]).problems
