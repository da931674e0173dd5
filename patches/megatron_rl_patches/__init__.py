"""Run-time adaptations of pinned upstream releases. patches/README.md lists each with its reason."""

from importlib.metadata import version

WRITTEN_FOR = {"megatron-core": "0.21.0", "sglang": "1.0.1", "flash-attn-4": "4.0.0b43"}


def require_version(package: str) -> None:
    found, wanted = version(package), WRITTEN_FOR[package]
    if found.split("+")[0] != wanted:
        raise ImportError(
            f"megatron-rl adapts {package} {wanted}, but {found} is installed; install {package}=={wanted}"
        )
