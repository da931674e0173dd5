"""LoRA, a critic and distillation each raise a tiny model's reward, which pays for low token ids, on real SGLang."""

import json

import pytest

from megatron_rl.cli import main
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, quick_servers, read_lines

pytestmark = pytest.mark.slow
LOW_TOKENS = f"{ROOT}/tests/helpers/user_code.py:low_tokens"


@pytest.fixture
def learn(live_config, sglang, ranks, tmp_path):
    """learn(name, changes) trains into that folder, and gives the last evaluation's reward once that has risen."""
    common = {
        "run": {"steps": 15},
        "data": {"eval": [{"path": tmp_path / "prompts.jsonl", "reward": LOW_TOKENS}]},
        "eval": {"every": 15, "temperature": 1.0, "samples_per_prompt": 16},
        "reward": {"fn": LOW_TOKENS},
        "rollout": {"servers": [sglang], "temperature": 1.0, "prompts_per_step": 10, "max_new_tokens": 2},
    }

    def train(name, *changes):
        assert ranks(1).run(train_here, live_config(common, *changes), f"run.dir={tmp_path / name}") == [None]
        rows = read_lines(tmp_path / name / "metrics.jsonl")
        before, after = (row["eval/reward"] for row in rows if "eval/reward" in row)
        assert after - before > 0.2
        return after

    return train


@pytest.mark.extended
def test_lora_learns_and_eval_scores_its_adapter(learn, tmp_path):
    longer = {"run": {"steps": 30}, "eval": {"every": 30}, "rollout": {"samples_per_prompt": 8, "max_new_tokens": 1}}
    reward = learn("lora", {"model": {"lora": {"rank": 8, "alpha": 16}}}, longer)
    adapter, output = f"model.lora.init={tmp_path}/lora/adapter", tmp_path / "scores"
    assert main(["eval", str(tmp_path / "config.yaml"), adapter, "-o", str(output)]) == 0
    assert json.loads((output / "metrics.json").read_text())["eval/reward"] == reward


@pytest.mark.extended
def test_a_policy_learns_with_a_critic_and_a_student_learns_from_it_with_no_reward(learn, tmp_path):
    learn("critic", {"algorithm": {"advantage": "gae"}, "critic": {"lr": 0.01}})
    teacher = {"distillation": {"coef": 1.0, "teacher": tmp_path / "critic/hf"}}
    learn("student", {"algorithm": teacher, "reward": {"fn": None}}, quick_servers())
