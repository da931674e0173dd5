"""Which server a request goes to, and how the pieces of an interrupted response are joined."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_rl.servers.generation import Generation, GenerationRequest, Piece
from megatron_rl.servers.routing import Affinity, Router
from tests.helpers.stand_ins import collect


@pytest.fixture
def router():
    router = Router([SimpleNamespace(name=name, state="ready", load=0) for name in "ab"], slots=256)
    router.note_change()
    return router


def choose(router, affinity, *loads):
    for server, load in zip(router.servers, loads):
        server.load = load
    return asyncio.run(router.choose(affinity)).name


@pytest.mark.parametrize(
    ("loads", "expected"), [((15, 0), "a"), ((16, 0), "b"), ((140, 100), "a"), ((150, 100), "b"), ((256, 230), "b")]
)
def test_a_later_turn_moves_only_from_a_far_busier_server_and_then_stays(loads, expected, router):
    group = Affinity()
    episode = Affinity(group)
    assert choose(router, episode, 0, 1) == "a"
    assert choose(router, episode, *loads) == choose(router, episode, 0, 1) == expected
    assert choose(router, Affinity(group), *loads) == "a"  # a first turn goes with its group


def test_a_group_whose_server_is_lost_moves_as_one(router):
    router.servers.append(SimpleNamespace(name="c", state="ready", load=0))
    group = Affinity()
    episodes = [Affinity(group), Affinity(group)]
    assert [choose(router, episode, 0, 1, 1) for episode in episodes] == ["a", "a"]
    router.servers[0].state = "down"
    assert [choose(router, episode, 0, load, 1) for episode, load in zip(episodes, (0, 5))] == ["b", "b"]


def piece(tokens, version, rows, is_interrupted=True):
    count = len(tokens)
    columns = {"sampler_logprobs": np.full(count, -1.0 - version)}
    inputs = {"routes": np.full(rows, version)}
    return Piece(Generation(np.array(tokens), columns, False, np.full(count, version), "a", inputs), is_interrupted, 0)


def test_a_response_goes_on_from_its_own_tokens_and_asks_only_for_new_routes():
    request = GenerationRequest([1, 2, 3], {"max_new_tokens": 5, "sampling_seed": 7})
    assert request.add(piece([4, 5], version=0, rows=4)) is None
    assert request.rest() == ([1, 2, 3, 4, 5], {"max_new_tokens": 3, "sampling_seed": 7})
    assert request.known_rows == 4
    whole = request.add(piece([6], version=1, rows=1, is_interrupted=False))
    assert whole.tokens.tolist() == [4, 5, 6] and whole.versions.tolist() == [0, 0, 1]
    assert whole.columns["sampler_logprobs"].tolist() == [-1, -1, -2]
    assert whole.input_columns["routes"].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("tokens", "kept", "truncated"),
    [([4, 9], 2, False), ([9, 4], 1, False), ([4, 4, 4], 3, True), ([4, 4, 9], 3, False), ([4, 4, 4, 9], 3, True)],
)
def test_a_response_that_ended_in_the_pass_that_aborted_it_does_not_go_on(tokens, kept, truncated):
    request = GenerationRequest([1], {"max_new_tokens": 3, "stop_token_ids": [9]})
    whole = request.add(piece(tokens, version=0, rows=len(tokens)))
    assert (whole.tokens.tolist(), whole.truncated) == (tokens[:kept], truncated)
    assert len(whole.input_columns["routes"]) == len(whole.versions) == kept


def test_the_hit_rate_is_the_share_of_prompt_tokens_that_were_cached(with_service):
    async def scenario(service, servers):
        servers[0].faults = [{"cached_tokens": 5}] * 4
        batch = await collect(service)
        return batch.metrics["perf/cache_hit_rate"], sum(map(len, servers[0].prompts))

    rate, prompt_tokens = with_service(scenario, servers=1)
    assert rate == 20 / prompt_tokens
