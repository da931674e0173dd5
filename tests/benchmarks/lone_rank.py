"""The step of `launch/card` that profiles one rank of a recipe. It is here because it needs the tests' lone trainer."""

from functools import partial

import torch

from megatron_rl.benchmarks.card.profiles import profile_kernels
from megatron_rl.benchmarks.card.step import read_recipe
from megatron_rl.benchmarks.update import time_steps
from megatron_rl.benchmarks.update.shapes import BatchShape
from megatron_rl.benchmarks.update.steps import Setting, configure
from tests.null_cuda import one_rank


def profile(setup, recipe, ranks, groups):
    """The forward and backward passes of rank 0, for so many groups."""
    config, model = read_recipe(setup, recipe)
    shape = BatchShape(model, int(groups), 16, 32) if setup.small else BatchShape(model, int(groups), 1024, 1920)
    setting = Setting(256 if setup.small else config.train.max_tokens_per_microbatch)
    with one_rank.lone_trainer(config, int(ranks), 0) as trainer:
        fill_with_random_weights(trainer)

        def passes(sequences, setting):
            configure(trainer, setting, share=True)
            if config.algorithm.replay_routes and not sequences[0].input_columns:
                one_rank.add_even_routes(sequences, trainer.model.architecture)
            one_rank.accumulate(trainer, config, sequences)
            trainer.discard_gradient()

        name, parallel = f"rank 0 of {ranks}", config.parallel
        flops = shape.flops(shares_prompts=True) / (parallel.tensor * parallel.pipeline * parallel.context)
        title = f"passes of {recipe}: {shape}"
        table = time_steps(setup.bench(trainer.world), shape, {name: (passes, setting)}, title, {name: flops})
        table.notes.append(trainer.model.description)
        table.notes.append("collectives take no time here, and the MFU assumes that all stages have equal work")
        yield table
        yield profile_kernels(name, partial(passes, shape.sequences(), setting))


@torch.no_grad()
def fill_with_random_weights(trainer):
    """A card multiplies zeros faster than other numbers, since they take less power."""
    for weight, *_ in trainer.model.weights.held:
        if weight.dim() == 1:
            weight.fill_(1.0)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
