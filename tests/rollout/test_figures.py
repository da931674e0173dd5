"""An evaluation's figures, with lost episodes, repeated rows and shaped rewards."""

import itertools
from collections import defaultdict

import pytest

from megatron_rl.rewards.math.normal_form import given_answer
from megatron_rl.tools.evaluate import as_table
from tests.helpers.stand_ins import scripted
from tests.helpers.support import merged, write_lines

GRADERS = "tests/rollout/graders.py"


@pytest.fixture
def evaluate(with_service, tmp_path):
    """Evaluates `files`, each a list of rows. The samples of a prompt are the words after its colon, in turn."""

    def run(files, **changes):
        temperatures, turns = [], defaultdict(itertools.count)

        def reply(prompt, _):
            words = prompt.partition(":")[2].partition("<|end|>")[0].split()
            return words[next(turns[prompt]) % len(words)]

        async def scenario(service, servers):
            scripted(servers, service.player.chat, reply)
            generate = servers[0].generate

            def noting(body):
                temperatures.append(body["sampling_params"]["temperature"])
                return generate(body)

            servers[0].generate = noting
            return await service.evaluate()

        base = {
            "data": {"eval": [write_lines(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()]},
            "reward": {"fn": None, "workers": None, "max_failure_rate": 1.0},
            "environment": {"name": f"{GRADERS}:Graded"},
            "rollout": {"max_new_tokens": 16},
        }
        evaluation = with_service(scenario, merged(base, changes), servers=1)
        evaluation.temperatures = set(temperatures)
        return evaluation

    return run


def rows(*samples, **columns):
    return [{"prompt": f"Case {n}: {words}", "answer": "1"} | columns for n, words in enumerate(samples)]


def assert_has(evaluation, expected):
    assert {name: evaluation.metrics.get(f"eval/{name}") for name in expected} == pytest.approx(expected)


def test_an_episode_without_a_score_counts_as_the_worst(evaluate):
    files = {
        "a": rows("1 1 1 1", "2 2 2 fail", "1 2 fail skip", "1 " * 400, wrong=-1),
        "b": rows("fail fail fail fail"),
    }
    evaluation = evaluate(files, eval={"samples_per_prompt": 4})
    assert_has(evaluation, {"pass@1": 0.25, "pass@4": 0.4, "maj@4": 0.2, "reward": -0.5, "acc": 0.25})
    assert_has(evaluation, {"a/pass@4": 0.5, "a/maj@4": 0.25, "a/acc": 5 / 16, "b/reward": -1, "b/pass@4": 0})
    table = [line.split()[:7] for line in as_table(evaluation.metrics).splitlines()]
    assert table == [
        ["source", "prompts", "episodes", "failed", "skipped", "overlong", "reward"],
        ["a", "4", "16", "2", "1", "4", "-0.375"],
        ["b", "1", "4", "4", "0", "0", "-1.000"],
        ["all", "5", "20", "6", "1", "4", "-0.500"],
    ]
    assert [row["skipped"] for row in evaluation.responses[12:16]] == ["its prompt is too long"] * 4


def test_a_part_that_some_episodes_lack_is_not_raised_or_states_its_count(evaluate):
    evaluation = evaluate({"a": rows("1", "2", "bare", "bare")})
    assert_has(evaluation, {"acc": 0.25, "acc_episodes": None, "value": 1.5, "value_episodes": 2})


def test_repeated_rows_are_one_problem_and_their_copies_are_its_samples(evaluate):
    copies = rows("1", "1 2 2 2", "2", "2") * 4
    numbered = [row | {"extra_info": {"index": index, "split": "test"}} for index, row in enumerate(copies)]
    evaluation = evaluate({"aime": numbered}, eval={"max_prompts": 2})
    assert_has(evaluation, {"prompts": 2, "episodes": 8, "pass@1": 0.625, "pass@4": 1, "reward_stderr": 0.375})
    assert evaluation.temperatures == {0.8}


def test_rows_of_one_prompt_may_be_different_problems_and_a_stray_copy_changes_nothing(evaluate):
    (row,) = rows("1")
    files = {
        "a": [row, row | {"answer": "2"}, row | {"seed": 1}, row | {"seed": 2}, *rows("2"), *rows("2")],
        "tasks": [{"prompt": "Begin: 1", "index": index} for index in range(3)],
    }
    evaluation = evaluate(files)
    assert_has(evaluation, {"a/prompts": 5, "a/episodes": 5, "a/reward": 0.6, "tasks/prompts": 3})
    assert evaluation.temperatures == {0}


@pytest.mark.slow
def test_columns_that_the_reward_never_sees_make_no_new_problem(evaluate):
    copies = [row | {"attempt": n} for n, row in enumerate(rows("1", "2") * 3)]
    reward = {"fn": f"{GRADERS}:exact", "workers": 1}
    evaluation = evaluate({"a": copies}, reward=reward, environment={"name": None}, eval={"temperature": 0.0})
    assert_has(evaluation, {"prompts": 2, "pass@3": 0.5, "reward_stderr": 0.5})
    assert evaluation.temperatures == {0}


def test_several_samples_are_drawn_at_the_temperature_of_training(evaluate):
    assert evaluate({"a": rows("1")}, eval={"samples_per_prompt": 2}).temperatures == {0.8}


def test_a_verdict_says_what_is_right_and_a_shaped_score_alone_does_not(evaluate):
    files = {
        "penalised": rows("1", "2", right=0.9, wrong=-0.1),
        "bonus": rows("1", "2", right=2.0, wrong=1.0, verdict="is_correct"),
        "plain": rows("1", "2", wrong=0.1, verdict=""),
        "hopeless": rows("2", "2", verdict=""),
        "low": rows("1", "2", right=0.9, verdict=""),
        "high": rows("1", "2", right=2.0, wrong=1.0, verdict=""),
        "costs": rows("1", "2", right=0.0, wrong=-1.0, verdict=""),
    }
    evaluation = evaluate(files)
    expected = {"penalised": 0.5, "bonus": 0.5, "plain": 0.5, "hopeless": 0, "low": None, "high": None, "costs": None}
    assert_has(evaluation, {f"{source}/pass@1": rate for source, rate in expected.items()} | {"pass@1": None})
    assert [row["right"] for row in evaluation.responses if row["source"] == "high"] == [None, None]
    assert_has(evaluate({"low": files["low"]}, reward={"right_from": 0.5}), {"pass@1": 0.5})


def test_a_shaped_score_does_not_stand_for_a_named_part_that_its_source_lacks(evaluate):
    files = {"a": rows("1", "2"), "b": rows("1", "2", right=0.9, verdict="")}
    assert_has(evaluate(files, reward={"right_key": "acc"}), {"a/pass@1": 0.5, "b/pass@1": None})


def test_equal_numbers_get_one_vote_however_they_are_written():
    spellings = ["0.5", ".50", "1/2", "2/4", r"\frac{1}{2}", r"$\dfrac{1}{2}$"]
    votes = {given_answer("", {"pred": text}) for text in spellings}
    assert len(votes) == 1 and not votes & {given_answer("", {"pred": text}) for text in ("-0.5", "1/0", "12")}


def test_a_lone_set_is_logged_once_but_keep_best_may_name_it(evaluate):
    metrics = evaluate({"eval": rows("1", "2")}, checkpoint={"keep_best": "eval/eval/pass@1"}).metrics
    assert {name: value for name, value in metrics.items() if name.count("/") > 1} == {"eval/eval/pass@1": 0.5}
