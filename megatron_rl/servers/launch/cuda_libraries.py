"""Which CUDA libraries a Python's torch uses. Another environment runs this file's text, so it imports only torch."""

import ctypes
import json
import os
import sys
from pathlib import Path


def nccl_version() -> str:
    """Of the library that is loaded, which need not be the one that torch was built with."""
    import torch

    try:
        library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:  # it is linked into torch
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def runtime_folder() -> str | None:
    """Where pip has put libcudart. torch finds it there, but the system's loader does not."""
    libraries = (library for entry in sys.path for library in Path(entry).glob("nvidia/*/lib/libcudart.so.*"))
    return next((str(library.parent.resolve()) for library in libraries), None)


if __name__ == "__main__":
    print(json.dumps({"nccl": nccl_version(), "runtime_folder": runtime_folder()}))
