"""Builds the native library, and loads it in place of NVIDIA's."""

import contextlib
import ctypes
import fcntl
import hashlib
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
CACHE = Path(tempfile.gettempdir(), f"null-cuda-{os.getuid()}")
H100_GIB = 79.6


class Cards(ctypes.Structure):
    """The library's settings and counters. Sizes are in bytes, and count what this process holds."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("count", "capacity", "largest_copy"),
            *("used", "pinned", "peak_pinned", "launches", "waits", "pcie_bytes"),
        )
    ]


def install(count: int = 8, gib: float = H100_GIB, largest_copy: int = 2**62) -> Cards:
    """Call this before torch is imported. Copies of over `largest_copy` bytes are skipped, and so touch no page."""
    assert "torch" not in sys.modules, "torch has already bound the real CUDA libraries"
    folder = build()
    cards = Cards.in_dll(ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL), "cards")
    cards.count, cards.capacity, cards.largest_copy = count, int(gib * 2**30), largest_copy
    (CACHE / "messages").mkdir(exist_ok=True)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), NULL_CUDA_MESSAGES=str(CACHE / "messages"))
    os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"  # or torch would ask NVML, which has no stand-in
    with contextlib.suppress(ValueError):  # every allocation is an open file
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    import megatron_rl  # noqa: F401  # it sets variables that torch reads on import

    importlib.import_module("torch").backends.cuda.enable_cudnn_sdp(False)  # cuDNN has no stand-in
    return cards


def build() -> Path:
    """Returns the folder that holds libcuda.so.1."""
    files = sorted(SOURCES.iterdir())
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]

    def compile_into(folder: Path) -> None:
        headers = [_package_folder("nvidia") / "cu13/include", _package_folder("triton") / "backends/nvidia/include"]
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-soname,libcuda.so.1"]
        flags += [f"-I{header}" for header in headers]
        subprocess.run(["g++", *flags, *SOURCES.glob("*.cpp"), "-o", folder / "libcuda.so.1"], check=True)

    return cached_folder(f"library-{digest}", compile_into)


def unpacked_wheel(*requirements: str) -> Path:
    """A folder for `sys.path` with just those packages, which must stay out of the environment itself."""

    def install_into(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *requirements]
        subprocess.run(pip, check=True, stdout=sys.stderr)

    return cached_folder(requirements[0].replace("==", "-"), install_into)


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Fills the folder once, however many ranks ask at the same time."""
    CACHE.mkdir(mode=0o700, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            unfinished = Path(tempfile.mkdtemp(dir=CACHE))
            fill(unfinished)
            unfinished.rename(CACHE / name)
    return CACHE / name


def _package_folder(name: str) -> Path:
    return Path(next(iter(importlib.util.find_spec(name).submodule_search_locations)))
