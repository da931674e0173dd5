"""Turns sequences into the microbatches that this layout needs, and counts the work in them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING

from megatron_rl.config.schema import TrainConfig
from megatron_rl.data.microbatch import Microbatch, build_microbatch
from megatron_rl.data.packing import Bundle, deal_to_replicas, pack
from megatron_rl.data.sequence import Sequence
from megatron_rl.runtime.rounding import round_up

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model

FP8_TOKEN_MULTIPLE = 16
_minibatch = attrgetter("minibatch")

type Packed = tuple[list[Bundle], list[Microbatch]]


@dataclass
class Work:
    """What a replica has computed."""

    flops: float = 0.0
    tokens: int = 0
    tokens_unshared: int = 0  # what `tokens` would be if every turn were computed alone


class Packer:
    def __init__(self, model: "Model", train: TrainConfig) -> None:
        self.groups, self.architecture, self.train = model.groups, model.architecture, train
        self.token_multiple = model.groups.parallel.tensor if model.config.sequence_parallel else 1
        if model.config.fp8:
            self.token_multiple *= FP8_TOKEN_MULTIPLE
        parallel = model.groups.parallel
        self.count_multiple = (
            parallel.pipeline if parallel.virtual_pipeline > 1 else 1
        )  # the interleaved schedule's rule
        self.remembered: dict[tuple[Sequence, ...], Packed] | None = None
        self.work = Work()

    def deal(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """One share for each replica."""
        return deal_to_replicas(sequences, self.groups.replicas, self.architecture, self.train.share_prefixes)

    def microbatches(self, sequences: list[Sequence], passes: int) -> list[Microbatch]:
        """Collective. `passes` is what running them will cost, in forward passes."""
        microbatches = []
        for _, members in groupby(sorted(sequences, key=_minibatch), _minibatch):
            bundles, built = self._packed(tuple(members))
            microbatches += built
            self.work.flops += passes * sum(bundle.flops for bundle in bundles)
            self.work.tokens += sum(bundle.tokens for bundle in bundles)
        self.work.tokens_unshared += sum(sequence.inputs_turn_by_turn for sequence in sequences)

        count = round_up(max(len(microbatches), 1), self.count_multiple)
        if self.groups.parallel.expert > 1:  # replicas exchange tokens in every microbatch
            count = int(self.groups.world.maximum(count))
        return microbatches + [self._build([], share=False) for _ in range(count - len(microbatches))]

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Within this, all passes over the same sequences use the same microbatches. Only columns may change."""
        self.remembered = {}
        try:
            yield
        finally:
            self.remembered = None

    def _packed(self, minibatch: tuple[Sequence, ...]) -> Packed:
        known = {} if self.remembered is None else self.remembered
        if minibatch not in known:
            parallel = self.groups.parallel
            budget = self.train.max_tokens_per_microbatch * parallel.context
            least = 2 * parallel.pipeline - 1  # enough to keep a pipeline busy
            settings = (self.architecture, self.train.share_prefixes, least, self.count_multiple)
            bundles, share = pack(list(minibatch), budget, *settings)
            known[minibatch] = bundles, [self._build(bundle.sequences, share) for bundle in bundles]
        return known[minibatch]

    def _build(self, sequences: list[Sequence], share: bool) -> Microbatch:
        context = self.groups.context
        return build_microbatch(sequences, share, self.token_multiple, context.size(), context.rank())

    def take_work(self) -> Work:
        """The work since the last call."""
        work, self.work = self.work, Work()
        return work
