"""DAPO's recipe, rewards that see a group, and what a job says when its reward is flat."""

import re

import pytest
import torch

from megatron_rl.cli import main
from megatron_rl.config.document import read_document
from megatron_rl.data.rollout_format import write_line
from megatron_rl.runtime.errors import RunError
from megatron_rl.tracking.console import sample_line
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.stand_ins import answered, collect
from tests.helpers.support import ROOT, merged, metrics, write_lines

USER_CODE = "tests/helpers/user_code.py"


@pytest.fixture
def sums(tmp_path):
    rows = [{"prompt": f"Say {i + 10}", "answer": i + 10, "id": f"row{i}"} for i in range(40)]
    return {"train": write_lines(tmp_path / "sums.jsonl", rows), "shuffle": False}


def asked(prompt):
    return int(re.search(r"\d+", prompt)[0])


def test_the_dapo_recipe_follows_the_papers_equations(with_service, sums, replay_config, model, ranks, tmp_path):
    recipe = read_document(ROOT / "configs/recipes/dapo-32b.yaml").values
    longest, cache, samples, prompts = 20, 8, 4, 4
    sampled = []

    def reply(prompt, seed):
        number = asked(prompt)
        is_right = [True, False, seed % 2, seed % 2][number % 4]
        sampled.append((number, text := f"{number + (not is_right)}" + " " * (seed % 23)))
        return text

    sizes = {"prompts_per_step": prompts, "samples_per_prompt": samples, "max_new_tokens": longest}
    rollout = recipe["rollout"] | sizes | {"overlong_buffer_tokens": cache, "colocate": None}
    batch = with_service(answered(reply), {"data": sums, "reward": recipe["reward"], "rollout": rollout})

    def shaped(number, text):  # equations 7 and 13
        length = min(len(text) + 1, longest)
        return (1 if int(text) == number else -1) + (
            0 if length <= longest - cache else (longest - cache - length) / cache
        )

    by_prompt = {number: [text for own, text in sampled if own == number] for number, _ in sorted(sampled)}
    kept = [number for number, texts in by_prompt.items() if 0 < sum(int(text) == number for text in texts) < samples]
    assert [each.group for each in batch.trajectories[::samples]] == [f"p{number - 10}" for number in kept]
    groups = [batch.trajectories[start : start + samples] for start in range(0, prompts * samples, samples)]
    for number, group in zip(kept, groups, strict=True):
        assert sorted(each.reward for each in group) == pytest.approx(
            sorted(shaped(number, t) for t in by_prompt[number])
        )
    assert batch.metrics["rollout/dropped_groups"] == 2 and len({each.reward for each in batch.trajectories}) > 4

    policy, losses, norms = reference.load(model()), [], []  # equation 12, over two minibatches
    turns = [[(each.turns[0].added.tolist(), each.turns[0].response.tolist()) for each in group] for group in groups]
    old = [[reference.score(policy, *turn, 1.0)[0].detach() for turn in group] for group in turns]
    adam = torch.optim.AdamW(policy.parameters(), 1.0, (0.9, 0.95), 1.0, 0.0)
    for minibatch in ((0, 1), (2, 3)):
        terms = []
        for index in minibatch:
            rewards = torch.tensor([each.reward for each in groups[index]])
            for turn, before, advantage in zip(turns[index], old[index], (rewards - rewards.mean()) / rewards.std()):
                ratio = (reference.score(policy, *turn, 1.0)[0] - before).exp()
                terms.append(torch.minimum(ratio * advantage, ratio.clamp(1 - 0.2, 1 + 0.28) * advantage))
        adam.zero_grad()
        (loss := -torch.cat(terms).mean()).backward()
        losses.append(loss.item()), norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 2.0).item())
        adam.step()
    algorithm = recipe["algorithm"] | {"minibatches": 2}
    config = replay_config({"algorithm": algorithm, "rollout": {"temperature": 1.0}, "optimizer": {"lr": 1.0}}, steps=1)
    (tmp_path / "replay.jsonl").write_text("".join(write_line(each, 1) for each in batch.trajectories))
    assert ranks(2).run(train_here, config) == [None] * 2
    (row,) = metrics(tmp_path / "run")
    assert [row["train/loss"], row["train/grad_norm"]] == pytest.approx([sum(losses) / 2, sum(norms) / 2], rel=1e-4)
    assert row["train/clip_fraction_low"] > 0 and row["train/clip_fraction_high"] > 0


def test_a_part_of_the_score_can_judge_ties_and_must_exist(with_service, sums):
    def step(tie_key):
        rollout = {"drop_tied_groups": True, "tie_key": tie_key, "max_sampling_rounds": 2}
        changes = {"data": sums, "reward": {"fn": f"{USER_CODE}:parts"}, "rollout": rollout}
        return with_service(answered(lambda _, seed: "abcdefg"[seed % 7] * 9), changes)

    batch = step("acc")
    assert batch.metrics.items() >= {"rollout/dropped_groups": 4, "reward/tokens": 6, "reward/cut": 1}.items()
    assert batch.trajectories[0].notes == {"source": "sums", "answer": "10", "right": False, "texts": {"why": "so"}}
    with pytest.raises(RunError, match="rollout.tie_key: .* part accuracy; use one of acc"):
        step("accuracy")


def test_the_ranking_judge_sees_the_group_and_leaves_evaluation_alone(with_service, sums):
    async def both(service):
        return await collect(service), await service.evaluate()

    reward = {"fn": "math", "group_fn": "examples/ideas/ranking_judge.py:rank"}
    changes = {"data": sums | {"eval": sums["train"]}, "reward": reward, "rollout": {"max_new_tokens": 40}}
    batch, evaluation = with_service(
        answered(lambda text, seed: f"{asked(text) + seed % 2}" + " " * (seed % 31), both), changes
    )
    for start in range(0, 12, 3):
        group = batch.trajectories[start : start + 3]
        merits = [(each.metrics["own_score"], -len(each.turns[0].response)) for each in group]
        assert [each.reward for each in group] == [sum(own > other for other in merits) / 2 for own in merits]
    assert {row["reward"] for row in evaluation.responses} == {0, 1}


def test_a_trl_reward_gets_the_whole_group_and_a_wrong_count_fails_it(with_service, sums):
    def step(name):
        changes = {"data": sums, "reward": {"fn": None, "group_fn": f"{USER_CODE}:{name}"}}
        return with_service(answered(lambda _, seed: "x" * (seed % 5)), changes)

    trajectories = step("longest_wins").trajectories
    for each in trajectories:
        longest = max(len(other.turns[0].response) for other in trajectories if other.group == each.group)
        assert each.reward == (len(each.turns[0].response) == longest)
    with pytest.raises(RunError, match="a reward for each of 3 responses"):
        step("too_few")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": {"answer_key": "id"}}, "end on the value in the column answer, which is not"),
        ({"rollout": {"max_new_tokens": 6}}, "100% of the responses were cut off, at rollout.max_new_tokens (6)"),
        ({"reward": {"args": {"phrase": "Result:"}}}, "wants a format"),
        ({}, None),
    ],
)
def test_each_cause_of_a_flat_reward_is_named(changes, cause, with_service, sums):
    base = {"data": sums, "reward": {"fn": "examples/arithmetic/reward.py:stated"}, "rollout": {"max_new_tokens": 40}}
    scenario = answered(lambda text, seed: f"The answer is {asked(text) + (seed % 3 == 0)}.")
    diagnosis = with_service(scenario, merged(base, changes)).diagnosis
    if cause is None:
        assert diagnosis is None
    else:
        assert cause in diagnosis and diagnosis.count("% of the responses") == 1


def test_the_console_shows_a_responses_end():
    line = sample_line(
        {"prompt": "Q", "response": "a" * 500 + " so 41", "reward": 0.0, "answer": "42", "truncated": True}
    )
    assert line.endswith("so 41'") and "answer '42', cut off" in line and len(line) < 200


def test_rollouts_are_printed_by_filter_with_their_trained_tokens_marked(with_service, sums, model, tmp_path, capsys):
    changes = {"data": sums, "reward": {"fn": "math"}, "rollout": {"truncated": "mask"}}
    replies = {10: "10", 11: "\x1b[2J", 12: "too long to fit", 13: "7"}
    batch = with_service(answered(lambda text, _: replies[asked(text)]), changes)
    (file := tmp_path / "rollouts.jsonl").write_text("".join(write_line(each, 2) for each in batch.trajectories))

    def printed(*flags, status=0):
        assert main(["rollouts", str(file), "--model", str(model()), *flags]) == status
        return "".join(capsys.readouterr())

    right, cut_off = printed("--min-reward", "1"), printed("--truncated", "--limit", "1")
    assert right.count("assistant\n⟦10<|end|>⟧") == 3 and "answer: 10\npred: 10" in right and "3 of 12" in right
    assert cut_off.count("assistant\ntoo lo\n") == 1 and "--limit shows more" in cut_off
    assert "\x1b" not in printed("--group", "p1") and "its sources are sums" in printed("--source", "other")
    assert "has no step 1; it has [2]" in printed("--step", "1", status=2)
