"""Whole replayed jobs against the reference trainer."""

import math

import pytest
import torch

from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, merged, metrics, read_lines, tier_for


def grpo(rewards):
    totals = torch.tensor([sum(row) for row in rewards], dtype=torch.float64)
    return [[float((total - totals.mean()) / (totals.std() + 1e-6))] * len(row) for total, row in zip(totals, rewards)]


def trloo(rewards):
    def to_go(row, turn):
        return sum(reward * 0.9**k for k, reward in enumerate(row[turn:]))

    def baseline(own, turn):
        others = [to_go(row, turn) for row in rewards if row is not own and turn < len(row)]
        return sum(others) / max(len(others), 1)

    return [[to_go(row, turn) - baseline(row, turn) for turn in range(len(row))] for row in rewards]


def ppo(new, old, advantage, low=0.8, high=1.2):
    return -torch.minimum((new - old).exp() * advantage, (new - old).exp().clamp(low, high) * advantage)


def gspo(new, old, advantage):
    return ppo(new, new.detach() - (new - old).mean().detach(), advantage, 0.9, 1.1)


def trajectory_rejection(rhos):
    return [(abs(torch.cat(rhos).mean().exp() - 1) <= 0.1) & (rho.exp().min() >= 0.55) for rho in rhos]


def ppo_with_kl(new, old, advantage, reference_logprobs):
    drift = reference_logprobs - new
    return ppo(new, old, advantage) + 0.3 * (drift.exp() - drift - 1).clamp(max=10)


KL_LOSS = {"loss_fn": "examples/ideas/kl_loss.py:ppo_with_kl", "loss_fn_config": {"kl_coef": 0.3}}
KL_FORMULAS = {"token_loss": ppo_with_kl, "loss_takes_reference": True}
GSPO = {
    "loss_fn": "gspo",
    "old_logprobs": "rollout",
    "loss_fn_config": {"eps_clip": 0.1},
    "aggregation": "seq_mean_token_mean",
}
GSPO_FORMULAS = {"token_loss": gspo, "own_old": False, "divisor": lambda turns, length: turns * length}
CASES = {  # ranks, config, the reference's formulas
    "one minibatch needs no old pass": (
        2,
        {"algorithm": {"minibatches": 1, "correction": {"max_weight": 1.2}}},
        {"token_loss": ppo, "parts": 1, "weights": lambda rhos: [rho.exp().clamp(max=1.2) for rho in rhos]},
    ),
    "gspo with whole turns in a chunk": (1, {"algorithm": GSPO, "train": {"head_chunk_tokens": 16}}, GSPO_FORMULAS),
    "gspo with turns longer than a chunk": (1, {"algorithm": GSPO, "train": {"head_chunk_tokens": 4}}, GSPO_FORMULAS),
    "gspo with turns across context ranks": (2, {"algorithm": GSPO, "parallel": {"context": 2}}, GSPO_FORMULAS),
    "kl, entropy and turn rejection in every dimension": (
        8,
        {
            "algorithm": {
                "kl_penalty_coef": 0.5,
                "entropy_coef": 0.1,
                "correction": {"reject_level": "turn", "reject_low": 0.85, "reject_high": 1.15},
            },
            "parallel": {"pipeline": 2, "context": 2, "overlap_grad_reduce": True, "overlap_param_gather": True},
            "train": {"head_chunk_tokens": 3},
        },
        {
            "token_loss": ppo,
            "kl": 0.5,
            "entropy_coef": 0.1,
            "weights": lambda rhos: [abs(r.mean().exp() - 1) <= 0.15 for r in rhos],
        },
    ),
    "trloo with trajectory rejection and a veto": (
        2,
        {
            "algorithm": {
                "advantage": "trloo",
                "gamma": 0.9,
                "aggregation": "seq_mean_token_sum",
                "correction": {"reject_level": "trajectory", "reject_low": 0.9, "reject_high": 1.1, "veto_below": 0.55},
            }
        },
        {"token_loss": ppo, "advantages": trloo, "weights": trajectory_rejection, "divisor": lambda turns, _: turns},
    ),
    "a KL term in the loss, and two passes": (
        4,
        {"algorithm": KL_LOSS | {"passes": 2}, "parallel": {"tensor": 2, "context": 2}},
        KL_FORMULAS | {"passes": 2},
    ),
    "a KL term against a model of another family": (
        4,
        {"algorithm": KL_LOSS | {"reference": "qwen3-moe"}, "parallel": {"tensor": 2}},
        KL_FORMULAS | {"other_reference": "qwen3-moe"},
    ),
    "the KL penalty against a deeper model, over three passes of one minibatch": (
        4,
        {
            "algorithm": {"kl_penalty_coef": 0.5, "reference": "llama3", "passes": 3, "minibatches": 1},
            "parallel": {"pipeline": 2, "virtual_pipeline": 2},
        },
        {"token_loss": ppo, "kl": 0.5, "other_reference": "llama3", "passes": 3, "parts": 1},
    ),
    "a user's own loss": (
        2,
        {
            "algorithm": {
                "loss_fn": f"{ROOT}/tests/helpers/user_code.py:tempered_ppo",
                "loss_fn_config": {"bonus": 0.2},
            },
            "parallel": {"tensor": 2},
        },
        {"token_loss": lambda new, old, advantage: -(new - old).exp() * advantage, "entropy_coef": 0.2},
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier_for(case[0])) for name, case in CASES.items()])
def test_matches_the_reference_trainer(name, model, ranks, replay_config, tmp_path):
    size, changes, formulas = CASES[name]
    if family := formulas.get("other_reference"):
        changes = merged(changes, {"algorithm": {"reference": model(family)}})
        formulas = formulas | {"other_reference": model(family)}
    lines = reference.rollouts(model(), steps=2, turns=3)
    for line in lines[4::5]:
        line["turns"][0]["keep"] = False
    ranks(size).run(train_here, replay_config(changes, lines=lines, steps=2))
    expected, history = reference.train(model(), lines, **{"advantages": grpo} | formulas)
    got = [[row["train/loss"], row["train/grad_norm"]] for row in metrics(tmp_path / "run")]
    assert got == [pytest.approx(step, rel=1e-4, abs=1e-6) for step in history]
    before, after = (reference.load(folder).state_dict() for folder in (model(), tmp_path / "run/hf"))
    for key, want in expected.state_dict().items():
        assert (after[key] - want).norm() <= 2e-4 * (want - before[key]).norm(), key


def test_dual_clip_is_ppo_until_a_ratio_passes_the_cap(ranks, replay_config, tmp_path):
    config = replay_config({"algorithm": {"old_logprobs": "rollout"}})

    def curve(name, *overrides):
        ranks(1).run(train_here, config, f"run.dir={tmp_path / name}", *overrides)
        return metrics(tmp_path / name)

    plain = curve("ppo")
    highest = max(row["train/ratio_max"] for row in plain)
    uncapped = curve(
        "uncapped", "algorithm.loss_fn=dual_clip", f"algorithm.loss_fn_config.clip_ratio_c={highest + 0.01}"
    )
    capped = curve("capped", "algorithm.loss_fn=dual_clip", "algorithm.loss_fn_config.clip_ratio_c=1.3")
    assert [row["train/loss"] for row in uncapped] == [row["train/loss"] for row in plain]
    assert capped[0]["train/clip_fraction_dual"] > 0
    assert capped[0]["train/loss"] < plain[0]["train/loss"] - 1e-3


@pytest.mark.parametrize("cause", ["ties", "rejection"])
def test_a_step_with_no_gradient_still_updates_and_logs(cause, model, ranks, replay_config, tmp_path):
    lines = reference.rollouts(model(), steps=2)
    for line in lines[12:]:
        line["turns"][0] |= (
            {"reward": 1.0} if cause == "ties" else {"logprobs": [0.0] * len(line["turns"][0]["response"])}
        )
    config = replay_config(
        {"algorithm": {"correction": {"veto_below": 0.3}}, "train": {"profile_steps": [1]}}, lines=lines, steps=2
    )
    ranks(2).run(train_here, config)
    ranks(2).run(train_here, config, f"run.dir={tmp_path / 'unskipped'}", "train.skip_zero_gradient=false")
    skipping, unskipped = (metrics(tmp_path / name)[1] for name in ("run", "unskipped"))
    assert skipping["train/grad_norm"] == unskipped["train/grad_norm"] == 0
    assert math.isfinite(skipping["train/entropy"] + skipping["rollout/logprob_gap"])
    assert 0 < skipping["train/scored_tokens"] < unskipped["train/scored_tokens"]
    for ours, theirs in zip(*(reference.load(tmp_path / name / "hf").parameters() for name in ("run", "unskipped"))):
        torch.testing.assert_close(ours, theirs)
    assert (tmp_path / "run/profiles/step-1-rank-1.json").stat().st_size > 1000
    if cause == "rejection":
        assert [row["name"] for row in read_lines(tmp_path / "run/warnings.jsonl")] == ["rejected"]


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"pipeline": 2, "context": 2}])
def test_an_advantage_function_and_a_losss_metrics_in_any_layout(parallel, model, ranks, replay_config, tmp_path):
    algorithm = {"advantage": "examples/ideas/median_baseline.py:advantages", "advantage_config": {"eps": 0.5}}
    algorithm |= {"loss_fn": "tests/helpers/user_code.py:weighted_by_sampler", "minibatches": 1}
    lines = reference.rollouts(model(), steps=1)
    config = replay_config({"algorithm": algorithm, "parallel": parallel, "train": {"head_chunk_tokens": 5}}, steps=1)
    assert ranks(4).run(train_here, config) == [None] * 4
    turns, theirs = [line["turns"][0] for line in lines], reference.load(model())
    rewards = torch.tensor([turn["reward"] for turn in turns]).view(4, 3)
    advantages = (rewards - rewards.median(1, keepdim=True).values) / (rewards.std(correction=0) + 0.5)
    advantages = advantages.flatten().repeat_interleave(torch.tensor([len(turn["response"]) for turn in turns]))
    gaps = torch.cat(
        [reference.score(theirs, t["prompt"], t["response"], 0.7)[0] - torch.tensor(t["logprobs"]) for t in turns]
    )
    expected = {"train/loss": -gaps.exp() * advantages, "loss/gap": gaps, "loss/positive": (advantages > 0).float()}
    (row,) = metrics(tmp_path / "run")
    assert [row[name] for name in expected] == pytest.approx(
        [each.mean().item() for each in expected.values()], abs=1e-5
    )


def test_later_passes_leave_the_logprob_gap_as_it_was(ranks, replay_config, tmp_path):
    config = replay_config({"optimizer": {"lr": 1.0}}, steps=1)
    for passes in (1, 3):
        ranks(1).run(train_here, config, f"algorithm.passes={passes}", f"run.dir={tmp_path / str(passes)}")
    assert metrics(tmp_path / "3", "rollout/logprob_gap") == pytest.approx(
        metrics(tmp_path / "1", "rollout/logprob_gap")
    )


@pytest.mark.cuda_path
def test_another_reference_on_cuda(model, cuda_ranks, ranks, replay_config, tmp_path):
    config = replay_config({"algorithm": KL_LOSS | {"reference": model("qwen3")}}, steps=2)
    assert cuda_ranks(1).run(train_here, config, "run.device=cuda") == [None]
    assert ranks(1).run(train_here, config, f"run.dir={tmp_path / 'cpu'}") == [None]
    assert metrics(tmp_path / "run", "loss/kl") == pytest.approx(metrics(tmp_path / "cpu", "loss/kl"), rel=1e-3)
