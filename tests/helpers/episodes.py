"""Generated episodes whose turns extend, trim or replace what came before."""

from itertools import pairwise

import numpy as np
from hypothesis import strategies as st

from megatron_rl.data.trajectory import Trajectory, TurnBuilder

# Two token values make shared prefixes, duplicates and nested sequences common.
IDS = st.lists(st.sampled_from([1, 256]), min_size=1, max_size=5)


@st.composite
def whole_turns(draw):
    """Each turn's whole prompt, its response and its logprobs."""
    turns, context = [], []
    for _ in range(draw(st.integers(1, 7))):
        kept = draw(st.just(len(context)) | st.integers(0, len(context)))
        prompt, response = context[:kept] + draw(IDS | st.just([]) if kept else IDS), draw(IDS)
        turns.append((prompt, response, [-(len(turns) + i / 8) for i in range(len(response))]))
        context = prompt + response
    return turns


def recorded(turns):
    recorder = TurnBuilder(Trajectory("group"))
    for prompt, response, logprobs in turns:
        columns = {"sampler_logprobs": np.array(logprobs, np.float32)}
        recorder.record(np.array(prompt, np.int32), np.array(response, np.int32), columns, reward=0.5)
    return recorder.trajectory


TRAJECTORIES = whole_turns().map(recorded)


def visible_slots(microbatch):
    """For each row, the slots of its history and its own."""
    segments = zip(microbatch.visible, microbatch.query_lengths)
    return [own[: len(own) - queries + i + 1] for own, queries in segments for i in range(queries)]


def attended_slots(part, rank, first_prefix_slot=0):
    """For each row, by its own segment and the lookbacks, which are all that attention is given."""
    size, starts = len(part.tokens), np.cumsum([0, *part.query_lengths])
    slots = [
        list(rank * size + np.arange(start, row + 1)) for start, end in pairwise(starts) for row in range(start, end)
    ]
    firsts = [(own, own.source * size) for own in part.lookbacks]
    firsts += [(own, first_prefix_slot + own.source * len(part.prefix.tokens)) for own in part.prefix_lookbacks]
    for lookback, first_slot in firsts:
        assert (np.diff(lookback.query_rows) > 0).all() and min(lookback.query_lengths + lookback.key_lengths) > 0
        rows = np.split(lookback.query_rows, np.cumsum(lookback.query_lengths))
        for block, keys in zip(rows, np.split(lookback.key_rows, np.cumsum(lookback.key_lengths))):
            for row in block:
                slots[row] += list(first_slot + keys)
    return slots
