"""Chooses the few tokens by which the trainer makes sure, at every step, that each server holds its weights."""

import dataclasses

from megatron_rl.data.trajectory import Turn
from megatron_rl.servers.fleet import Fleet

TOKENS, MOST_TURNS = 128, 16  # for each server


async def fresh_samples(fleet: Fleet, turns_by_server: dict[str, list[Turn]], version: int) -> dict[str, list[Turn]]:
    """Tokens of the weights that the trainer has now. A server whose turns are all older is asked for some."""
    samples, stale_prompts = {}, {}
    for server, turns in turns_by_server.items():
        by_length = sorted(turns, key=lambda turn: len(turn.prompt))  # the cheapest to score
        if fresh := [turn for turn in by_length if turn.version == version]:
            samples[server] = _first_tokens(fresh)
        elif turns:
            stale_prompts[server] = by_length[0].prompt
    return samples | await fleet.probe(stale_prompts)


def _first_tokens(turns: list[Turn]) -> list[Turn]:
    chosen, room = [], TOKENS
    for turn in turns[:MOST_TURNS]:
        chosen.append(dataclasses.replace(turn, response=turn.response[:room], logprobs=turn.logprobs[:room]))
        if (room := room - len(turn.response)) <= 0:
            break
    return chosen
