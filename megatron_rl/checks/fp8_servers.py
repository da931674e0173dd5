"""Whether servers can hold a model in FP8. SGLang refuses a matrix whose shards or fused parts would split a block."""

from collections.abc import Iterator

from megatron_rl.models import fp8
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.attention_kinds import Attention
from megatron_rl.models.mlp_kinds import DenseMLP, Experts
from megatron_rl.models.weight_rules import Rule, Split


def split_block(model: Architecture, size: int, attention_replicas: int, expert_ranks: int) -> str | None:
    """The first such matrix on a server of `size` ranks, in words."""
    for kind in model.kinds:
        for rule in kind.rules(model.hidden_size):
            ranks = size if isinstance(kind, DenseMLP | Experts) else size // attention_replicas
            if rule.experts:
                ranks //= expert_ranks
            least = kind.head_size if isinstance(kind, Attention) else 1  # a key/value head is repeated, not split
            for name, width in _widths(rule, ranks, least):
                if width % fp8.BLOCK:
                    return f"a rank's part of {name.split('.')[-2]} would be {width} wide"
    return None


def _widths(rule: Rule, ranks: int, least: int) -> Iterator[tuple[str, int]]:
    """Those that must be whole blocks."""
    matrices = [(name, shape) for name, shape in rule.tensors.items() if fp8.is_quantised(name)]
    if rule.split == Split.NONE:  # they are stacked, so only the last may end in a partial block
        yield from ((name, shape[0]) for name, shape in matrices[:-1])
    elif ranks > 1 or len(matrices) > 1:
        dim = 1 if rule.split == Split.COLUMNS else 0
        yield from ((name, max(shape[dim] // ranks, least)) for name, shape in matrices)
