"""A model of an H100's time: each torch operator costs its FLOPs, its bytes or one launch, whichever takes longest.

It leaves out attention, Triton kernels, collectives and pipeline bubbles.
"""

from collections import Counter

from torch.utils import _pytree as tree

from tests.null_cuda.host_memory import on_gpu
from tests.null_cuda.host_values import HostValues

FLOPS_A_SECOND, BYTES_A_SECOND, LAUNCH_SECONDS = 700e12, 3e12, 3e-6  # assumed
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")
GATHERS = ("index_select", "index", "embedding")
OVERWRITE_FIRST_ARGUMENT = ("copy_", "zero_", "fill_")


class Roofline(HostValues):
    """Adds up the modelled seconds of each operator, and the bytes of each kind of collective."""

    def __init__(self, limit):
        super().__init__(limit)
        self.seconds, self.collective_bytes = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = super().__torch_dispatch__(operator, types, arguments, keywords)
        inputs, outputs = ([x for x in tree.tree_leaves(side) if on_gpu(x)] for side in (arguments, result))
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d" and inputs:
            self.collective_bytes[name.strip("_")] += max(tensor.nbytes for tensor in inputs)
        elif operator.namespace == "aten" and outputs and not operator.is_view:
            self.seconds[name] += operator_seconds(name, inputs, outputs)
        return result


def operator_seconds(name, inputs, outputs):
    if "empty" in name or "attention" in name or name == "_unsafe_view":
        return 0.0
    flops = 0
    if name in PRODUCTS:
        left = inputs[1] if name.startswith("addmm") else inputs[0]
        flops = 2 * outputs[0].numel() * left.shape[-1]
    return max(flops / FLOPS_A_SECOND, _bytes_moved(name, inputs, outputs) / BYTES_A_SECOND, LAUNCH_SECONDS)


def _bytes_moved(name, inputs, outputs):
    if name in GATHERS:  # they read only the rows that they write
        return 2 * outputs[0].nbytes
    if name in OVERWRITE_FIRST_ARGUMENT or name.endswith(("_like", "new_zeros")):
        inputs = inputs[1:]
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs + outputs)  # a broadcast is read once
