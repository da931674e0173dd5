"""Runs a Python program on the null CUDA runtime.

    [torchrun ...] run.py SCRIPT [ARGUMENT ...]
    [torchrun ...] run.py -m MODULE [ARGUMENT ...]

NULL_CUDA_DEVICES=N  the cards of a node (default 8)
NULL_CUDA_TE=1       adds Transformer Engine; NULL_CUDA_TE=apex adds apex's fused weight gradients too
NULL_CUDA_FA4=0      leaves out FlashAttention-4, which is otherwise fetched on first use
"""

import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    as_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + as_module]
    if not sys.argv:
        sys.exit(__doc__)
    program_folder = Path.cwd() if as_module else Path(sys.argv[0]).resolve().parent
    sys.path[:1] = map(str, [program_folder, ROOT, ROOT / "patches"])

    from tests.null_cuda import library

    cards = library.install(int(os.environ.get("NULL_CUDA_DEVICES", 8)))
    from tests.null_cuda import extensions, flash_attention, linear_attention
    from tests.null_cuda.host_values import HostValues

    extensions.install(os.environ.get("NULL_CUDA_TE", ""))
    flash_attention.install(cards)
    linear_attention.install(real_kernels=False)
    with HostValues().everywhere():
        if as_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
