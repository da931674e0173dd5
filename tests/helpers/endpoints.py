"""Episodes that a test plays itself, through an agent's endpoint."""

import contextlib
import functools

from megatron_rl.chat.marked_text import marked_text
from megatron_rl.data.environment import Problem
from megatron_rl.episodes.agents.gateway import Gateway
from megatron_rl.episodes.agents.session import Session
from megatron_rl.episodes.spec import EpisodeSpec
from megatron_rl.servers.routing import Affinity
from tests.helpers.agents import client_of


@contextlib.asynccontextmanager
async def endpoint_of(service):
    spec = EpisodeSpec(
        Problem("Q"), None, None, None, service.config.environment, "g", 0, service.collector.sampling, ""
    )
    recorder = service.player.recorder(spec, Affinity())
    await (gateway := Gateway("127.0.0.1")).start()
    try:
        with gateway.serving(Session(recorder)) as endpoint:
            recorder.gateway, client = gateway, client_of(endpoint, max_retries=0)
            yield functools.partial(client.chat.completions.create, model="any"), recorder, endpoint
    finally:
        await gateway.close()


def shown(recorder):
    """The episode's sequences, with ⟦⟧ around what is trained."""
    return marked_text(recorder.chat, recorder.episode.trajectory)
