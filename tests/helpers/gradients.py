"""Reads each parameter's gradient out of one update, and compares it with that of transformers."""

from collections import defaultdict

from megatron_rl import Sample
from tests.helpers import reference

# With these the first update is −SCALE × gradient, which dwarfs the weights, so `save` exposes the gradient.
SCALE = 1e4
REVEALING = {"lr": SCALE * 1e8, "eps": 1e8, "clip_grad": None}


def samples():
    return [Sample(*row) for row in reference.gradient_batch()]


def held_copies(policy):
    policy._trainer.model.settle_weights()
    return [
        (piece[:4], parameter.detach().narrow(piece.dim, piece.offset, piece.length).float().cpu().numpy().tobytes())
        for parameter, pieces, _ in policy._trainer.model.weights.held
        for piece in pieces
    ]


def drifted(copies_by_rank):
    versions = defaultdict(set)
    for piece, values in (pair for copies in copies_by_rank for pair in copies):
        versions[piece].add(values)
    return [piece for piece, values in versions.items() if len(values) > 1]


def gradient_pairs(folder, target, loss_fn):
    """For each weight, flat: our gradient and that of transformers."""
    expected = reference.gradients(folder, loss_fn=loss_fn)[0]
    before, after = (dict(reference.load(path).named_parameters()) for path in (folder, target))
    return {
        name: ((before[name] - after[name]).detach().flatten() / SCALE, gradient.flatten())
        for name, gradient in expected.items()
        if gradient.numel()
    }


def gradient_errors(folder, target, loss_fn="ppo"):
    pairs = gradient_pairs(folder, target, loss_fn)
    return {name: float((ours - theirs).norm() / theirs.norm()) for name, (ours, theirs) in pairs.items()}
