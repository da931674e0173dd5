"""Routing, sampling and faults. Stand-in servers inject the faults; test_faults.py kills real ones."""

import asyncio
import gc
import json
from collections import defaultdict

import pytest

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.errors import RunError
from megatron_rl.preflight import preflight
from megatron_rl.rollout.fleet import Route
from megatron_rl.rollout.service import RolloutService
from support import ROOT, write_lines


class Faulty(StandIn):
    """`faults` are applied to the next replies, one each."""

    def __init__(self):
        super().__init__()
        self.faults, self.prompts, self.busy, self.busiest, self.frozen = [], [], 0, 0, False

    async def handle(self, request):
        while self.frozen:
            await asyncio.sleep(0.05)
        return await super().handle(request)

    async def generate(self, body):
        self.prompts.append(tuple(body["input_ids"]))
        self.busy += 1
        self.busiest = max(self.busy, self.busiest)
        reply = await super().generate(body)
        self.busy -= 1
        reply["meta_info"] |= self.faults.pop(0) if self.faults else {}
        return reply


@pytest.fixture
def with_service(live_config, model, monkeypatch):
    """Runs `scenario(service, stand_ins)` with the rollout process's own code, in this process."""
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "unused")

    def run(scenario, changes=None, servers=2):
        async def whole():
            stand_ins, service = [Faulty() for _ in range(servers)], RolloutService()
            urls = [await stand_in.start() for stand_in in stand_ins]
            checked = preflight(live_config({"rollout": {"servers": urls}}, changes or {}), [], 1)
            await service.start_servers(checked.config, model(), urls)
            await service.start_sampling(checked.task, 0)
            try:
                await sync(service, 0)
                return await asyncio.wait_for(scenario(service, stand_ins), 60)
            finally:
                await service.close()
                for stand_in in stand_ins:
                    await stand_in.runner.cleanup()

        return asyncio.run(whole())

    thresholds = gc.get_threshold()
    yield run
    gc.unfreeze()  # the service tunes the collector of its process
    gc.set_threshold(*thresholds)


async def sync(service, version):
    for call in (("begin", False), ("load_folder", "", version), ("finish", version)):
        await service.weights(*call)


async def collect(service, step=1):
    while (batch := await service.collect(step)) is None:
        await sync(service, step - 1)
    return batch


def test_groups_stay_together_on_the_least_loaded_server_within_bounds(with_service):
    async def scenario(service, servers):
        for server, seconds in zip(servers, (0.001, 0.05)):
            server.seconds_per_request = seconds
        await collect(service)
        homes = defaultdict(set)
        for index, server in enumerate(servers):
            for prompt in server.prompts:
                homes[prompt].add(index)
        assert len(homes) == 10 and {len(own) for own in homes.values()} == {1}
        assert servers[0].served > servers[1].served > 0
        assert max(server.busiest for server in servers) == 2

    with_service(scenario, {"rollout": {"prompts_per_step": 10}, "server": {"max_concurrent_requests": 2}})


@pytest.mark.parametrize(
    "fault",
    [{"finish_reason": {"type": "abort"}}, {"weight_version": "default"}, {"output_token_logprobs": [[None, 1, None]]}],
    ids=["aborted", "restarted unnoticed", "not finite"],
)
def test_a_bad_reply_is_never_trained(fault, with_service):
    async def scenario(service, servers):
        servers[0].faults = [{"output_token_logprobs": [[-0.1, 7, None]]} | fault]
        batch = await collect(service)
        assert [len(t.turns[0].response) for t in batch.trajectories] == [6] * 12
        assert not servers[0].faults

    with_service(scenario)


def test_a_hung_server_loses_its_requests_and_gets_weights_before_any_more(with_service):
    async def scenario(service, servers):
        servers[0].frozen = True
        assert len((await collect(service)).trajectories) == 12
        await sync(service, 1)
        servers[0].frozen = False
        while service.fleet.servers[0].state != "stale":
            await asyncio.sleep(0.05)
        assert {t.turns[0].version for t in (await collect(service, 2)).trajectories} == {1}
        assert servers[0].version == servers[1].version

    with_service(scenario, {"server": {"hang_seconds": 0.5}})


def test_an_id_outside_the_vocabulary_is_never_sent(with_service):
    async def scenario(service, servers):
        with pytest.raises(ValueError, match="token id 259"):
            await service.fleet.generate([1, 259], {}, Route())
        assert not servers[0].prompts

    with_service(scenario, servers=1)


@pytest.mark.parametrize(("rounds", "tied"), [(8, False), (1, True)])
def test_tied_groups_are_replaced_up_to_a_bound(rounds, tied, with_service):
    rollout = {"drop_tied_groups": True, "max_sampling_rounds": rounds, "samples_per_prompt": 6}
    changes = {
        "rollout": rollout,
        "data": {"shuffle": False},
        "reward": {"fn": f"{ROOT}/tests/user_code.py:odd_prompts_tie"},
    }
    batch = with_service(lambda service, _: collect(service), changes)
    assert [t.group for t in batch.trajectories[::6]] == (
        ["p0", "p2", "p1", "p3"] if tied else ["p0", "p2", "p4", "p6"]
    )
    assert batch.prompts_taken == (4 if tied else 7)


def test_cut_off_responses_are_masked_or_penalised(with_service):
    async def first_turn(service, servers):
        servers[0].faults = [{"finish_reason": {"type": "length"}}] * 12
        return (await collect(service)).trajectories[0].turns[0]

    kept, masked, penalised = (
        with_service(first_turn, {"rollout": {"truncated": way}}, 1) for way in ("keep", "mask", "penalize")
    )
    assert [(turn.keep, turn.reward) for turn in (masked, penalised)] == [(False, kept.reward), (True, kept.reward - 1)]


def task(tmp_path, answers, **changes):
    file = write_lines(
        tmp_path / "troubled.jsonl", [{"prompt": f"Case {answer}", "answer": answer} for answer in answers]
    )
    return {"data": {"train": file, "shuffle": False}} | changes


def test_failed_rewards_are_reported_with_their_sample_until_there_are_too_many(with_service, tmp_path):
    def changes(rate):
        reward = {"fn": f"{ROOT}/tests/user_code.py:troubled", "max_failure_rate": rate}
        return task(tmp_path, ["a", "raise", "nan", "b"], reward=reward)

    batch = with_service(lambda service, _: collect(service), changes(0.5))
    assert {t.group for t in batch.trajectories} == {"p0", "p3"} and batch.metrics(1)["rollout/failed_episodes"] == 6
    assert all(text in json.dumps(batch.failures) for text in ("Case raise", "no such thing", "Case nan", "finite"))
    with pytest.raises(RunError, match="max_failure_rate.*Case raise"):
        with_service(lambda service, _: collect(service), changes(0.4))


def test_episodes_end_and_fail_independently(with_service, tmp_path):
    environment = {"name": f"{ROOT}/tests/user_code.py:Chatter", "max_turns": 9, "timeout_seconds": 0.5}
    reward = {"fn": None, "workers": 2, "max_failure_rate": 0.5}
    changes = task(tmp_path, ["short", "raise", "hang", "long"], environment=environment, reward=reward)
    batch = with_service(lambda service, _: collect(service), changes | {"rollout": {"max_context_tokens": 150}})
    assert {(t.group, len(t.turns), t.metrics["turn"]) for t in batch.trajectories} == {("p0", 1, 1), ("p3", 3, 3)}
    assert all(len(turn.prompt) + len(turn.response) <= 150 for t in batch.trajectories for turn in t.turns)
    assert [("tool broke" in f["error"], "timeout_seconds" in f["error"]) for f in batch.failures[::3]] == [
        (True, False),
        (False, True),
    ]
