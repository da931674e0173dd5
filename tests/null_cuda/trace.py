"""Traces one update on one rank of a full-size job, with no GPU and no weights.

    trace.py CONFIG.yaml RANKS RANK PROMPT_TOKENS RESPONSE_TOKENS GROUPS [section.key=value ...] [--host-time]

GROUPS are those of one replica. Experts are chosen at random, so their load is even. Memory leaves out the CUDA context
and NCCL's buffers, and times come from the model in roofline.py. With --host-time it measures the host's time for a
microbatch instead. NULL_CUDA_TE and NULL_CUDA_FA4 work as in run.py.
"""

import argparse
import functools
import importlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LARGEST_COPY_BYTES = 2**16  # nothing larger is copied, so a full-size model touches few pages
ROOMY_GIB = 4000  # so that a layout too large for a card still shows its peak
SLOW_IMPORTS = ("tests.null_cuda.tracing", "torch._inductor.compile_fx", "torch.distributed.checkpoint", "transformers")


def with_torch_imported():
    """Returns `main`. Nothing has started CUDA yet, so the process can still fork."""
    from tests.null_cuda import library

    cards = library.install(count=1, gib=ROOMY_GIB, largest_copy=LARGEST_COPY_BYTES)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    return functools.partial(main, cards)


def main(cards) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    for name in ("ranks", "rank", "prompt_tokens", "response_tokens", "groups"):
        parser.add_argument(name, type=int)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--host-time", action="store_true")
    arguments = parser.parse_intermixed_args()

    from megatron_rl.config.document import read_document
    from megatron_rl.config.load import parse_section
    from megatron_rl.config.schema import Config
    from megatron_rl.runtime.errors import InputError
    from tests.null_cuda import extensions, flash_attention, linear_attention
    from tests.null_cuda.host_time import host_seconds
    from tests.null_cuda.tracing import trace

    try:
        config = parse_section(Config, "", read_document(arguments.config, arguments.overrides).values)
        if config.optimizer.offload:
            raise InputError("optimizer.offload would fill this machine's memory with the real state; trace without it")
        needs_te = config.model.layers == "transformer_engine" or config.model.fp8
        extensions.install(os.environ.get("NULL_CUDA_TE") or ("1" if needs_te else ""))
        flash_attention.install(cards)
        linear_attention.install(real_kernels=True)
        lengths = (arguments.prompt_tokens, arguments.response_tokens, arguments.groups)
        if arguments.host_time:
            seconds, backend = host_seconds(config, arguments.ranks, arguments.rank, *lengths)
            print(f"{backend}\nhost {1e3 * seconds:.0f} ms for each microbatch")
        else:
            print(trace(cards, config, arguments.ranks, arguments.rank, *lengths))
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.path[:1] = map(str, [ROOT, ROOT / "patches"])  # this file would hide Python's own `trace`
    with_torch_imported()()
