"""A prompt as a microbatch of its own, which the microbatches of its responses read."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.data.microbatch import build_microbatch
from megatron_rl.data.packing import Limits
from megatron_rl.data.rounds import in_step, pack_in_rounds, round_sizes
from megatron_rl.data.sequence import Sequence
from megatron_rl.models.families import parse_architecture
from tests.helpers.episodes import attended_slots, visible_slots

MODEL = parse_architecture(TINY_CONFIG)


def group(prompt, lengths, number=0):
    tokens = np.arange(prompt, dtype=np.int32) + 100 * number
    sequences = [Sequence.of_one_turn(tokens, np.full(length, own, np.int32)) for own, length in enumerate(lengths)]
    for sequence in sequences:
        sequence.group = number
    return sequences


@pytest.mark.parametrize(
    ("prompt", "lengths", "budget"),
    [(256, [200] * 8, 512), (1024, [4096] * 8, 8192), (500, [5, 300, 1, 90, 700], 512), (8000, [150] * 16, 8192)],
)
def test_a_prompt_is_computed_once_however_many_microbatches_its_responses_fill(prompt, lengths, budget):
    distinct = prompt + sum(length - 1 for length in lengths)
    assert sum(own.tokens for own in pack_in_rounds(group(prompt, lengths), budget, MODEL).bundles) < 1.01 * distinct


def test_a_round_that_would_save_little_is_not_made():
    assert not pack_in_rounds(group(20, [1000] * 8), 2048, MODEL).rounds
    assert not pack_in_rounds(group(256, [20] * 8), 512, MODEL).rounds


RESPONSES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=6)


@given(st.integers(1, 12), RESPONSES, st.integers(1, 20), st.sampled_from([1, 4]), st.sampled_from([1, 2, 3]))
def test_every_scored_row_of_a_reader_sees_exactly_its_own_history(prompt, responses, budget, multiple, context):
    sequences = [Sequence.of_one_turn(np.arange(prompt) + 5, np.array(response)) for response in responses]
    packing = pack_in_rounds(sequences, budget, MODEL)
    trained = [*packing.others, *(reader for each in packing.rounds for reader in each.readers)]
    assert Counter(sequence for own in trained for sequence in own.sequences) == Counter(sequences)
    for each in packing.rounds:
        places = [(multiple, context, rank) for rank in range(context)]
        prefixes = [build_microbatch(each.prefix.sequences, True, *place, is_prefix=True) for place in places]
        assert not any(len(prefix.targets) or prefix.sequences for prefix in prefixes)
        for reader in each.readers:
            limit = Limits.of_group(sequences, budget, MODEL).tokens
            assert len(reader.sequences) == 1 or each.prefix.tokens + reader.tokens <= limit
            parts = [build_microbatch(reader.sequences, True, *place, own) for place, own in zip(places, prefixes)]
            assert_rows_see_their_histories(parts, prefixes)


def assert_rows_see_their_histories(parts, prefixes):
    tokens = np.concatenate([own.tokens for own in parts + prefixes])
    positions = np.concatenate([own.positions for own in parts + prefixes])
    histories = [s.tokens[: i + 1].tolist() for s in parts[0].sequences for i in np.flatnonzero(s.mask)]
    assert sorted(np.concatenate([part.held for part in parts])) == list(range(len(histories)))
    for rank, part in enumerate(parts):
        visible = visible_slots(part)
        attended = attended_slots(part, rank, first_prefix_slot=len(parts) * len(part.tokens))
        assert [sorted(slots) for slots in attended] == [sorted(slots) for slots in visible]
        for row, target, place in zip(part.rows, part.targets, part.held):
            assert [*tokens[visible[row]], target] == histories[place]
            assert positions[visible[row]].tolist() == list(range(len(visible[row])))


def test_replicas_in_step_have_rounds_of_the_same_sizes_and_lose_nothing():
    shares = [group(50, [40] * 4) + group(50, [40] * 2, 1), group(50, [40] * 3) + group(9, [9], 1), []]
    packings = [pack_in_rounds(share, 100, MODEL) for share in shares]
    sizes = [round_sizes(packing) for packing in packings]
    assert sizes == [[4, 2], [3], []]
    for share, packing in zip(shares, (in_step(own, sizes) for own in packings)):
        assert [len(each.readers) for each in packing.rounds] == [4, 2] and not packing.others
        trained = [sequence for each in packing.rounds for reader in each.readers for sequence in reader.sequences]
        assert Counter(trained) == Counter(share)
