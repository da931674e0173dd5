"""The processor time that the host spends on a microbatch, as `trace.py --host-time` prints it.

There is no dispatch mode, so kernels are free, and only Python, torch's dispatch and the launchers are timed.
"""

import time

from megatron_rl.runtime.errors import InputError
from tests.null_cuda import one_rank

REPEATS = 6  # the first compiles
LEAST_GROUPS = 3  # so that what a pass costs once, such as its packing, weighs little


def host_seconds(config, ranks, rank, prompt_tokens, response_tokens, groups):
    """The least of some repeats, since other processes only ever add to it."""
    shape = (max(groups, LEAST_GROUPS), config.rollout.samples_per_prompt, prompt_tokens, response_tokens)
    with one_rank.lone_trainer(config, ranks, rank) as trainer:
        architecture = trainer.model.architecture
        if architecture.experts and config.parallel.expert * config.parallel.tensor > 1:
            raise InputError("--host-time computes no routes, so experts must be whole on one rank")
        times = []
        for _ in range(REPEATS):
            started = time.process_time()
            microbatches = one_rank.accumulate(trainer, config, one_rank.even_groups(*shape))
            times.append((time.process_time() - started) / len(microbatches))
        return min(times), trainer.model.description
