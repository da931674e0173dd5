"""What a card and its links are assumed to achieve. The planner and the tests' traces both model time with these."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

LAUNCH_SECONDS = 3e-6  # the least that a kernel takes
COLLECTIVE_SECONDS = 2e-5  # the least that a collective takes
NVLINK_BYTES_A_SECOND = 360e9  # in each direction, for each card
NETWORK_BYTES_A_SECOND = 45e9  # the same between nodes, with a 400 Gb/s adapter for each card
PCIE_BYTES_A_SECOND = 45e9


class Card(NamedTuple):
    gib: float
    bytes_a_second: float = 3e12  # the defaults are an H100's
    product_flops: float = 700e12  # a second, in bfloat16
    # These count the backward pass as 2.5 forward passes. The first is from published figures, the second measured.
    attention_flops: float = 450e12  # with Hopper's own instructions
    older_attention_flops: float = 280e12  # of FlashAttention-2


CARDS = {"H100": Card(gib=79.6), "H200": Card(gib=140.4, bytes_a_second=4.3e12)}


def gather_seconds(whole_bytes: float, ranks: Sequence[int], gpus_per_node: int) -> float:
    """An all-gather or a reduce-scatter. An all-reduce is one of each."""
    if len(ranks) == 1:
        return 0.0
    on_a_node = _ranks_on_a_node(ranks, gpus_per_node)
    speed = NVLINK_BYTES_A_SECOND
    if on_a_node < len(ranks):  # rings leave a node through the adapters of all its ranks
        speed = min(speed, on_a_node * NETWORK_BYTES_A_SECOND)
    return COLLECTIVE_SECONDS + whole_bytes * (1 - 1 / len(ranks)) / speed


def exchange_seconds(own_bytes: float, ranks: Sequence[int], gpus_per_node: int) -> float:
    """An all-to-all, in which every rank gets an equal part."""
    if len(ranks) == 1:
        return 0.0
    on_a_node = _ranks_on_a_node(ranks, gpus_per_node)
    part = own_bytes / len(ranks)
    near = (on_a_node - 1) * part / NVLINK_BYTES_A_SECOND
    far = (len(ranks) - on_a_node) * part / NETWORK_BYTES_A_SECOND
    return COLLECTIVE_SECONDS + max(near, far)


def send_seconds(size_bytes: float, ranks: Sequence[int], gpus_per_node: int) -> float:
    """From one of these ranks to another, over the slowest link between them."""
    one_node = _ranks_on_a_node(ranks, gpus_per_node) == len(ranks)
    return COLLECTIVE_SECONDS + size_bytes / (NVLINK_BYTES_A_SECOND if one_node else NETWORK_BYTES_A_SECOND)


def _ranks_on_a_node(ranks: Sequence[int], gpus_per_node: int) -> int:
    return min(Counter(rank // gpus_per_node for rank in ranks).values())
