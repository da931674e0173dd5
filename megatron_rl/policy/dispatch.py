"""Brings each token to its experts, sorted by expert, and brings the sum of their results back.

Only under expert parallelism must the host learn how many rows a rank gets. It waits for that while the device still
moves tokens, and only once for each layer and microbatch, since recompute uses the same dispatch again.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_rl.kernels.grouped import run_lengths
from megatron_rl.kernels.placement import Placement
from megatron_rl.models.mlp_kinds import Experts
from megatron_rl.planning.layout import gathers_tokens


def dispatch_for(experts: Tensor, kind: Experts, pg_collection: Any, most_tokens: int) -> "Dispatch":
    """`experts` is [tokens, experts per token]. Collective."""
    group = pg_collection.ep
    if group.size() == 1:  # the tensor ranks, if there are several, each hold a slice of every expert
        if pg_collection.expt_tp.size() == 1:
            return Dispatch(experts, _sorted_by(experts, kind.count))
        return _Gather(experts, kind, pg_collection.expt_tp, range(kind.count), len(experts))
    if gathers_tokens(group.size(), kind):
        held = kind.count // group.size()
        return _Gather(experts, kind, group, range(held * group.rank(), held * (group.rank() + 1)), most_tokens)
    return _Exchange(experts, kind, group)


class Dispatch:
    """To this rank's own experts."""

    def __init__(self, experts: Tensor, placement: Placement) -> None:
        self.experts, self.placement = experts, placement

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The rows for this rank's experts, which `placement.ends` divides among them, and the weight of each row."""
        return self.placement.spread(x), self.placement.sort(weights)

    def bring_back(self, rows: Tensor) -> Tensor:
        return self.placement.collect(rows)


class _Gather(Dispatch):
    """Every rank gets all tokens, and picks out those for the experts that it holds."""

    def __init__(self, experts: Tensor, kind: Experts, group: Any, held: range, tokens_per_rank: int) -> None:
        self.group, self.padding = group, tokens_per_rank - len(experts)
        everyones = self._gathered(experts.int(), padding_value=kind.count)
        # Counted from this rank's first expert, all others come after its last, and so does the padding.
        super().__init__(experts, _sorted_by((everyones - held.start) % (kind.count + 1), len(held)))
        self.row_count = _OnItsWay(self.placement.ends[-1]) if len(held) < kind.count else None

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = self._gathered(x), self._gathered(weights)
        if self.row_count:
            self.placement.keep(self.row_count.wait())
            self.row_count = None
        return super().send(x, weights)

    def bring_back(self, rows: Tensor) -> Tensor:
        own = tensor_parallel.reduce_scatter_to_sequence_parallel_region(super().bring_back(rows), self.group)
        return own[: -self.padding] if self.padding else own

    def _gathered(self, x: Tensor, padding_value: int = 0) -> Tensor:
        padded = F.pad(x, (0, 0, 0, self.padding), value=padding_value) if self.padding else x
        return tensor_parallel.gather_from_sequence_parallel_region(padded, group=self.group)


class _Exchange(Dispatch):
    """Each choice travels only to the rank that holds its expert. The rows from all ranks are sorted again there."""

    def __init__(self, experts: Tensor, kind: Experts, group: Any) -> None:
        self.experts, self.group, self.outgoing = experts, group, _sorted_by(experts, kind.count)
        sent = run_lengths(self.outgoing.ends).view(group.size(), -1)
        self.received = torch.empty_like(sent)  # rows, by the rank that sends them and by this rank's experts
        dist.all_to_all_single(self.received, sent, group=group)
        self.row_counts: _OnItsWay | None = _OnItsWay(torch.stack([sent, self.received]).sum(2))

    def send(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = self.outgoing.spread(x), self.outgoing.sort(weights)
        if self.row_counts:
            self.rows_to, self.rows_from = self.row_counts.wait()
            self.placement, self.row_counts = self._sort_received(), None
        x, weights = (tensor_parallel.all_to_all(self.group, own, self.rows_from, self.rows_to) for own in (x, weights))
        return super().send(x, weights)

    def bring_back(self, rows: Tensor) -> Tensor:
        by_sender = super().bring_back(rows)
        return self.outgoing.collect(tensor_parallel.all_to_all(self.group, by_sender, self.rows_to, self.rows_from))

    def _sort_received(self) -> Placement:
        ranks, held = self.received.shape
        experts = torch.arange(held, dtype=torch.int16, device=self.received.device).repeat(ranks)
        return Placement(
            experts.repeat_interleave(self.received.flatten(), output_size=sum(self.rows_from))[:, None], held
        )


def _sorted_by(choices: Tensor, bins: int) -> Placement:
    return Placement(choices.short(), bins)  # a radix sort takes a pass for each byte


class _OnItsWay:
    """A copy to the host, which can be awaited without awaiting the work that comes after it."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.to("cpu", non_blocking=True)
        self.arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> Any:
        if self.arrival:
            self.arrival.synchronize()
        return self.values.tolist()
