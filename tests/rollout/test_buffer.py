"""The rollout process with groups that outlast their step, on stand-in servers that decode and can be interrupted."""

import asyncio
import itertools
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_rl.benchmarks.decoding import Decoding, LengthBook
from megatron_rl.data.batch import UsedPrompts
from megatron_rl.planning.decoding import DecodeSpeed
from megatron_rl.rollout.service import NeedsWeights
from tests.helpers.stand_ins import collect, hold_back, sync, task
from tests.helpers.support import merged

GRADERS = "tests/rollout/graders.py"


def decoding(lengths, pass_seconds=1e-4):
    """Makes servers that give each new prompt's responses the next of these lists of lengths."""
    book = LengthBook(iter(lengths))
    return lambda: Decoding(DecodeSpeed(64, pass_seconds, 1e-12, 1e-12, 0, 0), book)


def episodes(tmp_path, answers, environment=None, **rollout):
    return task(
        tmp_path,
        answers,
        run={"steps": 100},
        reward={"fn": None, "workers": None, "max_failure_rate": 1.0},
        rollout={"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 400} | rollout,
        environment=environment or {"name": f"{GRADERS}:Seeded"},
    )


def groups_of(batch):
    return list(dict.fromkeys(trajectory.group for trajectory in batch.trajectories))


def test_a_response_goes_on_after_each_of_the_trainers_turns_and_names_each_tokens_version(with_service, tmp_path):
    async def scenario(service, servers):
        batches = []
        for step in (1, 2, 3):
            batches.append(await collect(service, step))
            await service.pauses.release_memory()
            assert not servers[0].running
            await sync(service, step)
        return batches

    lengths = itertools.chain([[400, 5]], itertools.repeat([40, 40]))
    changes = episodes(tmp_path, "abcdefgh", max_staleness=2, steps_ahead=1)
    batches = with_service(scenario, changes, servers=1, kind=decoding(lengths, 2e-3))
    assert list(map(groups_of, batches)) == [["p1"], ["p2"], ["p0"]]
    long, short = (trajectory.turns[0] for trajectory in batches[2].trajectories)
    assert len(long.response) == len(long.columns["sampler_logprobs"]) == 400
    assert [version for version, _ in itertools.groupby(long.versions)] == [0, 1, 2]
    assert short.versions.tolist() == [0] * 5
    metrics = batches[2].metrics
    assert metrics["rollout/staleness"] == 2
    assert metrics["rollout/staleness_mean"] == pytest.approx(2 - long.versions.sum() / 405)
    assert [batch.metrics["rollout/untrained_token_fraction"] for batch in batches] == [0, 0, 0]
    assert [batch.used_prompts[:2] for batch in batches] == [(0, (1,)), (0, (1, 2)), (3, ())]


def test_the_tokens_of_an_aborted_group_count_as_untrained_even_in_mid_response(with_service, tmp_path):
    lengths = [[400, 10], [50, 50]]
    changes = episodes(tmp_path, "ab", oversample=1.0)
    batch = with_service(lambda service, _: collect(service), changes, servers=1, kind=decoding(lengths, 5e-3))
    assert groups_of(batch) == ["p1"]
    assert 55 / 155 < batch.metrics["rollout/untrained_token_fraction"] < 410 / 510


@pytest.mark.parametrize("drops", [False, True])
def test_failures_that_show_together_count_against_the_steps_that_they_were_started_for(drops, with_service, tmp_path):
    async def scenario(service, servers):
        release = hold_back(servers[0], service, "Case raise")
        failed = []
        for step in range(1, 5):
            if step == 3:
                release.set()
                await asyncio.sleep(0.3)
            failed.append((await collect(service, step)).metrics["rollout/failed_episodes"])
            await sync(service, step)
        return failed

    changes = episodes(tmp_path, ["raise", *"abcd"], prompts_per_step=5, max_staleness=3, max_new_tokens=4)
    changes = merged(changes, {"run": {"steps": 4}, "rollout": {"drop_tied_groups": drops}})
    failed = with_service(scenario, merged(changes, {"reward": {"max_failure_rate": 0.25}}), servers=1)
    assert failed[:2] == [0, 0] and max(failed) >= 4


def test_an_evaluation_sees_one_version_and_leaves_the_buffer_as_it_is(with_service, tmp_path):
    async def scenario(service, servers):
        release = hold_back(servers[0], service, "Case slow")
        await collect(service)
        await service.pauses.begin(1, only_stale=False)
        evaluation = asyncio.create_task(service.evaluator.evaluate())
        asked_before = len(servers[0].prompts)
        await asyncio.sleep(0.1)
        assert len(servers[0].prompts) == asked_before  # it waits for the new weights
        await sync(service, 1)
        assert (await evaluation).metrics["eval/episodes"] == 2
        release.set()
        return groups_of(await collect(service, 2))

    held_out = tmp_path / "held-out.jsonl"
    held_out.write_text('{"prompt": "x", "answer": "1"}\n{"prompt": "y", "answer": "2"}\n')
    changes = episodes(tmp_path, ["slow", *"abc"], max_staleness=1, max_new_tokens=4)
    assert with_service(scenario, merged(changes, {"data": {"eval": held_out}}), servers=1) == ["p0"]


@pytest.mark.slow
def test_an_agents_time_stands_still_in_the_trainers_turn(with_service, tmp_path):
    async def scenario(service, servers):
        step = asyncio.create_task(collect(service))
        while not servers[0].running:
            await asyncio.sleep(0.01)
        await service.pauses.release_memory()
        await asyncio.sleep(2.5)
        await sync(service, 0)
        return await step

    async def without_syncing(service, servers):
        service._answer = lambda start: start()  # the scenario itself ends the trainer's turn
        return await scenario(service, servers)

    agent = {"agent": f"{GRADERS}:impatient_agent", "timeout_seconds": 1.5, "workers": 1}
    changes = episodes(tmp_path, "a", agent)
    batch = with_service(without_syncing, changes, servers=1, kind=decoding(itertools.repeat([100, 100]), 2e-3))
    assert not batch.failures
    assert [[len(turn.response) for turn in each.turns] for each in batch.trajectories] == [[100], [100]]


@pytest.mark.slow
@settings(max_examples=20, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    ahead=st.integers(0, 2),
    slack=st.integers(0, 3),
    colocated=st.booleans(),
    drops=st.booleans(),
    oversample=st.sampled_from([0.0, 0.0, 0.4]),
    seed=st.integers(0, 10**6),
)
def test_through_delays_failures_ties_and_kills_no_token_is_too_old_and_no_prompt_lost(
    with_service, tmp_path, ahead, slack, colocated, drops, oversample, seed
):
    rng = random.Random(seed)
    last_step = 8
    # Any four prompts in a row hold a good one, and no two that fail are close, so that no step is empty.
    answers = [
        f"{rng.choice(['fine', 'tie', 'raise'][: 2 + (i % 7 == 0)]) if i % 4 else 'fine'} {i}" for i in range(400)
    ]
    rollout = {"prompts_per_step": 3, "max_staleness": ahead + slack, "steps_ahead": ahead}
    rollout |= {"drop_tied_groups": drops, "oversample": oversample}
    environment = {"name": f"{GRADERS}:Seeded", "max_turns": 2}
    changes = merged(episodes(tmp_path, answers, environment, **rollout), {"run": {"steps": last_step}})
    changes["rollout"]["max_new_tokens"] = 150
    batches = []

    async def launch(service, servers):
        """Ends as a killed job does. Only the steps that it has handed over are kept."""
        await sync(service, len(batches))
        for step in range(len(batches) + 1, last_step + 1):
            if rng.random() < 0.2 and service.fleet.servers[0].state == "ready":
                asyncio.get_running_loop().call_later(rng.random() / 100, service.fleet.servers[1].fail, "killed")
            while isinstance(batch := await service.collect(step), NeedsWeights):
                await sync(service, step - 1, only_stale=True)
            if rng.random() < 0.1:
                return
            batches.append(batch)
            if colocated:
                await service.pauses.release_memory()
            await asyncio.sleep(rng.random() / 100)
            await sync(service, step)

    while len(batches) < last_step:
        lengths = ([min(int(rng.lognormvariate(2, 1.5)) + 1, 150) for _ in range(2)] for _ in itertools.count())
        used = batches[-1].used_prompts if batches else UsedPrompts()
        with_service(launch, changes, used=used, kind=decoding(lengths))

    trained = [int(group[1:]) for batch in batches for group in groups_of(batch)]
    assert len(trained) == len(set(trained))
    for step, batch in enumerate(batches, 1):
        for turn in (turn for trajectory in batch.trajectories for turn in trajectory.turns):
            assert step - 1 - ahead - slack <= turn.versions.min() <= turn.versions.max() <= step - 1
    used = batches[-1].used_prompts
    untrained = {*range(used.taken), *used.ahead} - set(trained)
    assert len(untrained) + len(trained) == used.total
    aborted = sum(batch.metrics.get("rollout/aborted_groups", 0) for batch in batches)
    excused = ("raise", "tie") if drops else ("raise",)
    assert sum(not answers[position].startswith(excused) for position in untrained) <= aborted
    if not drops and not oversample:
        assert sorted([*untrained, *trained]) == list(range(3 * last_step))
