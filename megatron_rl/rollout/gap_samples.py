"""Chooses the few tokens by which the trainer makes sure, at every step, that each server holds its weights."""

from megatron_rl.data.batch import GapSamples
from megatron_rl.data.sequence import Sequence
from megatron_rl.data.trajectory import Turn
from megatron_rl.servers.fleet import Fleet

TOKENS = 128  # for each server
MOST_TURNS = 16


async def fresh_samples(fleet: Fleet, first_turns: dict[str, list[Turn]], version: int) -> GapSamples:
    """Tokens of the weights that the trainer has now. A server whose turns are all older is asked for some.

    `first_turns` has, for each server, the first turns of the episodes that it began. Their `added` is their prompt.
    """
    samples = {}
    stale_prompts = {}
    for server, turns in first_turns.items():
        by_length = sorted(turns, key=lambda turn: len(turn.added))  # the cheapest to score
        if fresh := [turn for turn in by_length if turn.version == version]:
            samples[server] = _first_tokens(fresh)
        elif turns:
            stale_prompts[server] = by_length[0].added
    return samples | await fleet.probe(stale_prompts)


def _first_tokens(turns: list[Turn]) -> list[Sequence]:
    chosen = []
    room = TOKENS
    for turn in turns[:MOST_TURNS]:
        columns = {name: values[:room] for name, values in turn.columns.items()}
        sample = Sequence.of_one_turn(turn.added, turn.response[:room], **columns)
        sample.input_columns = {name: rows[: len(sample.inputs)] for name, rows in turn.input_columns.items()}
        chosen.append(sample)
        room -= len(turn.response)
        if room <= 0:
            break
    return chosen
