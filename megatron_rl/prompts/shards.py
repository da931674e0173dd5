"""Reads a large source's shards side by side."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.chat.tools import Tools
from megatron_rl.data.environment import Messages
from megatron_rl.prompts.loading import NoRows
from megatron_rl.prompts.prompt_set import PromptSet
from megatron_rl.prompts.screening import shape_of
from megatron_rl.runtime.pool import WorkerPool
from megatron_rl.runtime.threads import on_background_loop

LARGE_BYTES = 2**22  # of all shards together. Below it, starting workers costs more than it saves
MOST_WORKERS = 32
ONE_ROW_IN = 500  # is set aside for the checks that need the tokenizer, as is the first of each shape

type Example = tuple[str, str | Messages, Tools | None]  # a row's place, its prompt and its tools
type ShardRows = tuple[PromptSet | None, list[Example]]  # None for an empty one
type Load = Callable[..., PromptSet]  # `load_prompts`, with a source's settings


def are_large(files: list[Path]) -> bool:
    return len(files) > 1 and sum(file.stat().st_size for file in files if file.is_file()) > LARGE_BYTES


def read_shards(files: list[Path], load: Load, in_one_process: bool) -> Iterator[ShardRows]:
    """Checks the form of every row, but tokenises none."""
    size = 1 if in_one_process else min(len(os.sched_getaffinity(0)), MOST_WORKERS, len(files))
    with contextlib.closing(WorkerPool(ShardReader, "a worker that reads data")) as pool:
        on_background_loop(pool.start(size)).result()
        calls = [on_background_loop(pool.call(ShardReader.read, file, load)) for file in files]
        yield from (call.result() for call in calls)


class ShardReader:
    def __init__(self) -> None:
        gc.disable()  # rows hold no cycles, and looking for some would take a fifth of the time

    async def read(self, file: Path, load: Load) -> ShardRows:
        examples: list[Example] = []
        shapes = set()
        numbers = itertools.count()

        def set_aside(where: str, prompt: str | Messages, tools: Tools | None) -> bool:
            shape = (shape_of(prompt), bool(tools))
            if next(numbers) % ONE_ROW_IN == 0 or shape not in shapes:
                shapes.add(shape)
                examples.append((where, prompt, tools))
            return True

        try:
            return load(file, screen=set_aside), examples
        except NoRows:
            return None, []
