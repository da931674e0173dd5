"""Routing, sampling and faults. Stand-in servers inject the faults; test_faults.py kills real ones."""

import asyncio
import base64
import json
import logging
import re
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.data.batch import UsedPrompts
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import parse_architecture
from megatron_rl.runtime.errors import RunError
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.generation import GenerationRequest
from megatron_rl.servers.routing import Affinity
from tests.helpers.stand_ins import collect, sync, task
from tests.helpers.support import ROOT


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
        servers[1].paths.clear()
        assert {t.turns[0].version for t in (await collect(service, 2)).trajectories} == {1}
        assert set(servers[1].paths) == {"/generate"}  # the one that returned was synced alone
        assert servers[0].version == servers[1].version

    with_service(scenario, {"server": {"hang_seconds": 0.5}})


def test_an_id_outside_the_vocabulary_is_never_sent(with_service):
    async def scenario(service, servers):
        with pytest.raises(ValueError, match="token id 259"):
            await service.fleet.generate(GenerationRequest([1, 259], {}), Affinity())
        assert not servers[0].prompts

    with_service(scenario, servers=1)


@pytest.mark.parametrize(("rounds", "tied"), [(8, False), (1, True)])
def test_tied_groups_are_replaced_up_to_a_bound(rounds, tied, with_service):
    rollout = {"drop_tied_groups": True, "max_sampling_rounds": rounds, "samples_per_prompt": 6}
    changes = {
        "rollout": rollout,
        "data": {"shuffle": False},
        "reward": {"fn": f"{ROOT}/tests/helpers/user_code.py:odd_prompts_tie"},
    }
    batch = with_service(lambda service, _: collect(service), changes)
    assert [t.group for t in batch.trajectories[::6]] == (
        ["p0", "p2", "p1", "p3"] if tied else ["p0", "p2", "p4", "p6"]
    )
    assert batch.used_prompts == UsedPrompts(4 if tied else 7)


def test_cut_off_responses_are_masked_or_penalised(with_service):
    async def first_turn(service, servers):
        servers[0].faults = [{"finish_reason": {"type": "length"}}] * 12
        return (await collect(service)).trajectories[0].turns[0]

    kept, masked, penalised = (
        with_service(first_turn, {"rollout": {"truncated": way}}, 1) for way in ("keep", "mask", "penalize")
    )
    assert [(turn.keep, turn.reward) for turn in (masked, penalised)] == [(False, kept.reward), (True, kept.reward - 1)]


def test_failed_rewards_are_reported_with_their_sample_until_there_are_too_many(with_service, tmp_path):
    def changes(rate):
        reward = {"fn": f"{ROOT}/tests/helpers/user_code.py:troubled", "max_failure_rate": rate}
        return task(tmp_path, ["a", "raise", "undefined", "b"], reward=reward)

    batch = with_service(lambda service, _: collect(service), changes(0.5))
    assert {t.group for t in batch.trajectories} == {"p0", "p3"} and batch.metrics["rollout/failed_episodes"] == 6
    assert all(
        text in json.dumps(batch.failures) for text in ("Case raise", "no such thing", "Case undefined", "finite")
    )
    with pytest.raises(RunError, match="max_failure_rate.*Case raise"):
        with_service(lambda service, _: collect(service), changes(0.4))


def test_episodes_end_and_fail_independently(with_service, tmp_path):
    environment = {"name": f"{ROOT}/tests/helpers/user_code.py:Chatter", "max_turns": 9, "timeout_seconds": 0.5}
    reward = {"fn": None, "workers": None, "max_failure_rate": 0.5}
    changes = task(tmp_path, ["short", "raise", "hang", "long"], environment=environment, reward=reward)
    batch = with_service(lambda service, _: collect(service), changes | {"rollout": {"max_context_tokens": 150}})
    assert {(t.group, len(t.turns), t.metrics["turn"]) for t in batch.trajectories} == {("p0", 1, 1), ("p3", 3, 3)}
    assert all(turn.length <= 150 for t in batch.trajectories for turn in t.turns)
    assert [("tool broke" in f["error"], "timeout_seconds" in f["error"]) for f in batch.failures[::3]] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (
            lambda: web.json_response(
                {"meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1, 999]]}}
            ),
            "token id 999",
        ),
        (lambda: web.Response(text="<html>Please log in</html>"), "web page"),
        (lambda: web.json_response({"text": "hello"}), "not SGLang's"),
        (None, "leaves requests unanswered"),
    ],
    ids=["outside the vocabulary", "HTML", "other JSON", "silence"],
)
def test_a_servers_fault_is_its_own_and_costs_no_episode(answer, words, with_service):
    async def scenario(service, servers):
        servers[0].replies = [answer]
        return await collect(service)

    with mock.patch.object(logging.getLogger("megatron_rl"), "warning") as warning:
        batch = with_service(scenario, {"server": {"hang_seconds": 0.3}}, servers=1)
    assert len(batch.trajectories) == 12 and not batch.failures
    assert re.match(rf"http://127.0.0.1:\d+ is down.*{words}", warning.call_args[0][0])


def test_a_server_that_is_at_work_may_take_long(with_service):
    async def scenario(service, servers):
        servers[0].seconds_per_request, servers[0].reports_load = 2.5, True
        await service.fleet.generate(GenerationRequest([1], {"max_new_tokens": 1}), Affinity())
        return len(servers[0].prompts)

    assert with_service(scenario, {"server": {"hang_seconds": 0.3}}, servers=1) == 1


def test_a_web_page_at_the_servers_address_is_refused_at_once(live_config):
    class LoginPage(StandIn):
        async def handle(self, request):
            return web.Response(text="\n<!DOCTYPE html><p>Please log in")

    async def scenario():
        fleet = Fleet(
            preflight(live_config(), [], 1, read_data=False).config,
            [await page.start()],
            "",
            parse_architecture(TINY_CONFIG),
        )
        try:
            await asyncio.wait_for(fleet.started(), 30)
        finally:
            await fleet.close()
            await page.runner.cleanup()

    page = LoginPage()
    with pytest.raises(RunError, match="web page.*check rollout.servers"):
        asyncio.run(scenario())


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (None, "returns no routed experts.*--enable-return-routed-experts"),
        (np.zeros((2, 4, 2), np.int32), "same expert twice.*--moe-runner-backend"),  # what an unused buffer holds
        (np.arange(7, dtype=np.int32), "do not fit model.path"),
    ],
)
def test_a_server_without_sound_routes_ends_the_run_but_can_evaluate(routes, message, with_service, model):
    async def scenario(service, servers):
        request = ([1, 2], {"max_new_tokens": 1})
        assert not (
            await service.fleet.generate(GenerationRequest(*request, for_training=False), Affinity())
        ).input_columns
        servers[0].faults = [{} if routes is None else {"routed_experts": base64.b64encode(routes).decode()}]
        await service.fleet.generate(GenerationRequest(*request), Affinity())

    with pytest.raises(RunError, match=message):
        with_service(scenario, {"model": {"path": model("qwen3-moe")}, "algorithm": {"replay_routes": True}}, 1)
