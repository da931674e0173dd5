"""The packages that a GPU's machine may lack, as a folder of wheels that can be carried there."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_rl.benchmarks.card.parts import ROOT
from megatron_rl.benchmarks.card.runner import Step

# In the versions of requirements/. None brings its dependencies, which would include another torch.
TRAINER = ("megatron-core", "pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection")
PEERS = ("liger-kernel==0.8.7", "cut-cross-entropy==25.1.1", "verl==0.9.1")
FLASH_ATTENTION_4 = (
    "flash-attn-4==4.0.0b43",
    "apache-tvm-ffi==0.1.11",
    "quack-kernels==0.6.5",
    "torch-c-dlpack-ext==0.1.5",
    *(f"nvidia-cutlass-dsl{part}==4.8.0" for part in ("", "-libs-base", "-libs-core", "-libs-cu13")),
)
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in (17, 24, 27, 28, 34)))


def requirements(with_flash_attention_4: bool) -> list[str]:
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements/cpu.txt").read_text(), re.MULTILINE))
    optional = FLASH_ATTENTION_4 if with_flash_attention_4 else ()
    return [*(f"{name}=={pins[name]}" for name in TRAINER), *PEERS, *optional]


def download(folder: Path, with_flash_attention_4: bool) -> int:
    """For Python 3.12 on x86-64 Linux, whatever this machine has. Returns pip's exit status."""
    target = ["--python-version=3.12", "--implementation=cp", *(f"--platform={name}" for name in PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *target]
    with tempfile.TemporaryDirectory() as scratch:
        if status := subprocess.call([*pip, "--dest", scratch, *requirements(with_flash_attention_4)]):
            return status
        folder.mkdir(parents=True, exist_ok=True)
        ours = {_package(pin) for pin in requirements(with_flash_attention_4=True)}
        for earlier in folder.glob("*.whl"):  # two versions of a package would stop the installation
            if _package(earlier.name.partition("-")[0]) in ours:
                earlier.unlink()
        shutil.copytree(scratch, folder, dirs_exist_ok=True, copy_function=shutil.copy)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels, of {sum(sizes) / 2**20:.1f} MiB")
    return 0


def _package(name: str) -> str:
    return name.partition("==")[0].lower().replace("_", "-")


def installation(folder: Path, packages: Path) -> Step:
    """Into `packages`, for PYTHONPATH, so the machine's own environment stays as it is."""
    # Python reads no .pth file in such a folder unless told to, and FlashAttention-4's compiler is found by one.
    (packages / "sitecustomize.py").write_text(f"import site\n\nsite.addsitedir({str(packages)!r})\n")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", str(packages)]
    return Step("install", [*pip, *offline, *map(str, sorted(folder.glob("*.whl")))], seconds=60)
