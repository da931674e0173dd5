"""Turns sequences into the microbatches that this layout needs, and counts the work in them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megatron_rl.config.schema import TrainConfig
from megatron_rl.data.microbatch import Microbatch, build_microbatch
from megatron_rl.data.packing import deal_to_replicas, pack
from megatron_rl.data.sequence import Sequence
from megatron_rl.runtime.rounding import round_up

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model

FP8_TOKEN_MULTIPLE = 16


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
        self.work = Work()

    def deal(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """One share for each replica."""
        return deal_to_replicas(sequences, self.groups.replicas, self.architecture, self.train.share_prefixes)

    def microbatches(self, sequences: list[Sequence], passes: int) -> list[Microbatch]:
        """Collective. `passes` is what running them will cost, in forward passes."""
        parallel = self.groups.parallel
        multiple = parallel.pipeline if parallel.virtual_pipeline > 1 else 1  # the interleaved schedule's rule
        budget = self.train.max_tokens_per_microbatch * parallel.context
        least = 2 * parallel.pipeline - 1  # enough to keep a pipeline busy
        bundles, share = pack(sequences, budget, self.architecture, self.train.share_prefixes, least, multiple)
        self.work.flops += passes * sum(bundle.flops for bundle in bundles)
        self.work.tokens += sum(bundle.tokens for bundle in bundles)
        self.work.tokens_unshared += sum(sequence.inputs_turn_by_turn for sequence in sequences)

        count = round_up(max(len(bundles), 1), multiple)
        if parallel.expert > 1:  # replicas exchange tokens in every microbatch
            count = int(self.groups.world.maximum(count))
        contents = [bundle.sequences for bundle in bundles] + [[]] * (count - len(bundles))
        context = self.groups.context
        return [build_microbatch(own, share, self.token_multiple, context.size(), context.rank()) for own in contents]

    def take_work(self) -> Work:
        """The work since the last call."""
        work, self.work = self.work, Work()
        return work
