"""Takes in this rank's shards a round at a time, and gives them to the model's loader.

The loader expects whole tensors. It gets ones in which only the parts that it reads are filled.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .link import Link


def receive(model: Any, link: Link, rounds: range, handed_over: Tensor) -> None:
    planned = [link.manifest["rounds"][number] for number in rounds]
    buffers = iter([handed_over]) if link.manifest["is_handed_over"] else _arrivals(link, planned)
    for this_round, buffer in zip(planned, buffers, strict=True):
        tensors = _completed_tensors(link, this_round["steps"], buffer)
        if any(complete for _, complete in this_round["steps"]):
            model.load_weights(tensors)
        if list(tensors):  # this also takes in the parts after the last complete tensor
            raise RuntimeError("the model's loader has left tensors unread")
    if handed_over.is_cuda:  # the trainer reuses its memory as soon as the request is answered
        torch.cuda.synchronize()


def _arrivals(link: Link, planned: list[dict[str, Any]]) -> Iterator[Tensor]:
    """Each round travels while the one before it is loaded."""
    group = link.group
    nothing = torch.empty(0, dtype=torch.uint8, device=link.device)
    most_bytes = max(sum(size for _, size in each["senders"]) for each in link.manifest["rounds"])
    buffers = link.kept_buffers or [nothing.new_empty(most_bytes), nothing.new_empty(most_bytes)]
    if link.device.type == "cpu":  # fresh pages cost a sync more than its copying
        link.kept_buffers = buffers

    def start(number: int) -> Any:
        sizes = [0] * group.size()
        for sender, size in planned[number]["senders"]:
            sizes[sender] = size
        return group.alltoall_base(buffers[number % 2][: sum(sizes)], nothing, sizes, [0] * group.size())

    work = start(0)
    for number in range(len(planned)):
        work.wait()
        if link.is_closed:  # an aborted exchange may end without an error
            raise RuntimeError("the trainer has given this sync up")
        if number + 1 < len(planned):
            work = start(number + 1)
        yield buffers[number % 2]


def _completed_tensors(link: Link, steps: list[Any], buffer: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One after the other, so that few whole tensors exist at once."""
    unfinished = link.unfinished
    for parts, complete in steps:
        for name, (row, end_row, column, end_column), offset in parts:
            shape, dtype = link.manifest["tensors"][name]
            count = (end_row - row) * (end_column - column)
            dtype = getattr(torch, dtype)
            values = buffer[offset : offset + count * dtype.itemsize].view(dtype)
            if complete and count == torch.Size(shape).numel():
                unfinished[name] = values.view(shape)
                continue
            if name not in unfinished:
                unfinished[name] = values.new_empty(shape)
            place = unfinished[name].view(shape[0], -1)[row:end_row, column:end_column]
            place.copy_(values.view_as(place))
        for name in complete:
            yield name, unfinished.pop(name)
