"""How the Triton kernels cut rows into tiles. Sizes depend only on the model, so that no new length compiles anew."""

TILE_VALUES = 4096
VALUES_PER_WARP = 512
# A kernel that also sums a weight's gradient runs so many programs, two for each of an H100's multiprocessors.
SUMMING_PROGRAMS = 264


def tile(width: int) -> dict[str, int]:
    """A kernel's keywords for whole rows of this width."""
    block = 1 << (width - 1).bit_length()
    rows = max(TILE_VALUES // block, 1)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // VALUES_PER_WARP, 32)}
