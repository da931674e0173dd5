"""The methods and the newer losses each raise a tiny model's reward, which pays for low token ids, on real SGLang."""

import json
from statistics import fmean

import pytest

from megatron_rl.cli import main
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, metrics, quick_servers, read_lines, write_lines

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
        print(f"{name}: {before:.2f} to {after:.2f}")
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


OBJECTIVES = {
    "exact top-p": {"rollout": {"top_p": 0.8}},
    "dppo": {"algorithm": {"loss_fn": "dppo", "aggregation": "prompt_mean"}, "rollout": {"max_staleness": 2}},
    "score centering": {"algorithm": {"loss_fn": "score_centering"}, "rollout": {"max_staleness": 2}},
}


@pytest.mark.extended
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_learns(name, seed, learn):
    learn("run", OBJECTIVES[name], {"run": {"seed": seed}, "rollout": {"samples_per_prompt": 8}})


@pytest.mark.extended
@pytest.mark.parametrize("seed", [0, 1])
def test_a_student_learns_each_source_from_the_top_tokens_of_its_own_teacher(seed, learn, tmp_path):
    """One teacher has learnt to say low ids and the other high ones, whatever the prompt."""
    high_tokens = LOW_TOKENS.replace("low", "high")
    sources = []
    for name, reward in (("low", LOW_TOKENS), ("high", high_tokens)):
        file = write_lines(tmp_path / f"{name}.jsonl", [{"prompt": f"{i} {name * 4}", "answer": i} for i in range(10)])
        sources.append({"path": file, "reward": reward})
        task = {"data": {"train": file, "eval": sources[-1:]}, "reward": {"fn": reward}}
        learn(
            name,
            task,
            {"run": {"seed": seed, "steps": 25}, "eval": {"every": 25}, "rollout": {"samples_per_prompt": 8}},
        )
    teachers = {name: tmp_path / name / "hf" for name in ("low", "high")}
    student = {
        "run": {"seed": seed, "steps": 40},
        "eval": {"every": 40},
        "data": {"train": [source["path"] for source in sources], "eval": sources},
        "reward": {"fn": None},
        "algorithm": {"distillation": {"coef": 1.0, "top_tokens": 32, "by_source": teachers}},
    }
    learn("student", student, quick_servers())
    rows = [row for row in read_lines(tmp_path / "student/metrics.jsonl") if "eval/reward" in row]
    for name in teachers:
        assert rows[-1][f"eval/{name}/reward"] - rows[0][f"eval/{name}/reward"] > 0.2
    divergence = metrics(tmp_path / "student", "train/teacher_kl")
    assert fmean(divergence[-5:]) < 0.3 * divergence[0]
