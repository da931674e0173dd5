from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.algorithms.minibatches import training_sequences
from megatron_rl.benchmarks.synthetic import TINY_CONFIG, random_trajectories
from megatron_rl.config.schema import AlgorithmConfig
from megatron_rl.data.microbatch import build_microbatch
from megatron_rl.data.packing import bundle, deal_to_replicas, pack
from megatron_rl.data.sequence import merge_turns
from megatron_rl.kernels.attention import Segments, segment_attention
from megatron_rl.models.families import parse_architecture
from tests.helpers.episodes import TRAJECTORIES

MODEL = parse_architecture(TINY_CONFIG)


def in_groups(trajectories):
    sequences = []
    for number, trajectory in enumerate(trajectories):
        for sequence in merge_turns(trajectory):
            sequence.group = number % 3
            sequences.append(sequence)
    return sequences


SEQUENCES = st.lists(TRAJECTORIES, max_size=5).map(in_groups)


@given(SEQUENCES, st.booleans(), st.sampled_from([1, 4]), st.sampled_from([1, 2, 3]))
def test_every_scored_row_sees_exactly_its_own_history(sequences, share, multiple, context):
    parts = [build_microbatch(sequences, share, multiple, context, rank) for rank in range(context)]
    assert len({len(part.tokens) for part in parts}) == 1 and len(parts[0].tokens) % multiple == 0
    tokens, positions = (np.concatenate([getattr(part, name) for part in parts]) for name in ("tokens", "positions"))
    histories = [s.tokens[: i + 1].tolist() for s in parts[0].sequences for i in np.flatnonzero(s.mask)]
    assert sorted(np.concatenate([part.held for part in parts])) == list(range(len(histories)))
    for part in parts:
        keys = np.arange(len(tokens)) if part.key_index is None else part.key_index
        visible = [
            own[: len(own) - queries + i + 1]
            for own, queries in zip(np.split(keys, np.cumsum(part.key_lengths)), part.query_lengths)
            for i in range(queries)
        ]
        for row, target, place in zip(part.rows, part.targets, part.held):
            assert [*tokens[visible[row]], target] == histories[place]
            assert positions[visible[row]].tolist() == list(range(len(visible[row])))


@pytest.mark.parametrize("prefix", [0, 2, 9])
def test_attention_ends_its_diagonal_at_the_bottom_right(prefix):
    query, key, value = (torch.randn(prefix + 4, heads, 8) for heads in (4, 2, 2))
    whole = segment_attention(query, key, value, Segments([prefix + 4], [prefix + 4], None, query.device))
    last = segment_attention(
        query[prefix:], key, value, Segments([4], [prefix + 4], torch.arange(prefix + 4), query.device)
    )
    torch.testing.assert_close(last, whole[prefix:])


@given(SEQUENCES, st.integers(1, 30), st.booleans())
def test_packing_keeps_every_sequence_once_and_within_budget(sequences, budget, share):
    bundles, shared = pack(sequences, budget, MODEL, share)
    assert Counter(sequence for each in bundles for sequence in each.sequences) == Counter(sequences)
    for each in bundles:
        assert len(each.sequences) == 1 or len(build_microbatch(each.sequences, shared).tokens) <= budget


def test_a_shared_prompt_is_held_once_and_sharing_that_saves_little_is_dropped():
    sequences = training_sequences(random_trajectories(10_000, 1, 8, prompt=9, response=5), AlgorithmConfig())
    assert len(build_microbatch(sequences, share=True).tokens) == 9 + 8 * 4
    assert pack(sequences, 1000, MODEL, share=True)[1]
    assert not pack(
        training_sequences(random_trajectories(10_000, 1, 8, 1, 100), AlgorithmConfig()), 1000, MODEL, True
    )[1]


@pytest.mark.parametrize(("groups", "split"), [(16, False), (3, True)])
def test_replicas_are_balanced_and_groups_split_only_when_that_needs_it(groups, split):
    sequences = training_sequences(random_trajectories(259, groups, 8, prompt=9, response=9), AlgorithmConfig())
    shares = deal_to_replicas(sequences, 4, MODEL, share=True)
    loads = [bundle(share, MODEL, True).flops for share in shares]
    assert Counter(sequence for share in shares for sequence in share) == Counter(sequences)
    assert max(loads) <= 1.15 * np.mean(loads)
    assert (sum(len({sequence.group for sequence in share}) for share in shares) > groups) == split
