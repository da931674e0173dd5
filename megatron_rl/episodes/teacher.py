"""The teacher of on-policy distillation: servers that are never synced, and that score what the policy has sampled."""

import asyncio
import functools
import math
import os
from collections.abc import Set
from pathlib import Path

import numpy as np

from megatron_rl.chat.template import end_ids_of
from megatron_rl.checks.other_models import inspect_teacher, vocab_size_of
from megatron_rl.config.schema import Config
from megatron_rl.data.sequence import merge_turns
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.hf.hub import TOKENIZER_FILES, model_folder
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.client import TEACHER_KEY_VARIABLE, WrongKey
from megatron_rl.servers.fleet import Fleet
from megatron_rl.servers.launch.keeper import Target
from megatron_rl.servers.routing import Affinity
from megatron_rl.servers.server import Server


class Teacher:
    def __init__(self, config: Config, targets: list[Target], admin_key: str, policy: Architecture) -> None:
        self.config = config
        self.settings = config.algorithm.distillation
        own_key = os.environ.pop(TEACHER_KEY_VARIABLE, "")  # so that no reward or its subprocess sees it
        # Someone else's server has no need of the key that can replace the policy's weights.
        self.fleet = Fleet(config, targets, own_key if self.settings.urls else admin_key, policy, self._check)
        # Each request that waits in the fleet polls it, so a backlog waits here.
        self.requests = asyncio.Semaphore(len(targets) * config.server.max_concurrent_requests)
        self.folders: frozenset[Path] = frozenset()  # with the config and tokenizer of each server's model

    async def start(self) -> None:
        if self.settings.model:
            self.folders |= {await asyncio.to_thread(model_folder, self.settings.model, TOKENIZER_FILES)}
        try:
            await self.fleet.started()
        except WrongKey:
            raise InputError(
                f"algorithm.distillation.teacher: the teacher asks for its key; give it in {TEACHER_KEY_VARIABLE}"
            ) from None

    async def score(self, trajectory: Trajectory, policy_endings: Set[int] = frozenset()) -> None:
        """Gives each turn its `teacher_logprobs`. Turns that extend each other take one request.

        Ending a turn is one act, whichever token spells it. So the token with which the policy ends one gets the
        logprob of the ending that the teacher finds likeliest there.
        """
        affinity = Affinity()
        turns = iter(trajectory.turns)
        for sequence in merge_turns(trajectory):
            tokens = sequence.tokens.tolist()
            first = int(sequence.mask.argmax())
            scores = await self._logprobs(tokens, first, affinity)
            for logprobs in sequence.split_by_turn(scores[sequence.mask[first:]]):
                turn = next(turns)
                last = turn.length - 1
                if tokens[last] in policy_endings:
                    logprobs[-1] = await self._likeliest_ending(tokens[: last + 1], logprobs[-1], affinity)
                turn.columns["teacher_logprobs"] = logprobs

    async def _likeliest_ending(self, tokens: list[int], logprob: float, affinity: Affinity) -> float:
        """`logprob` is that of the last token, which is the policy's ending."""
        endings = {token for folder in self.folders for token in _endings(folder)}
        for ending in sorted(endings - {tokens[-1]}):
            if logprob >= math.log(0.5):  # no other can be likelier
                break
            (other,) = await self._logprobs([*tokens[:-1], ending], len(tokens) - 1, affinity)
            logprob = max(logprob, other)
        return logprob

    async def _logprobs(self, tokens: list[int], first: int, affinity: Affinity) -> np.ndarray:
        try:
            async with self.requests:
                return await self.fleet.score(tokens, first, affinity)
        except (InputError, RunError) as error:
            raise RunError(f"the teacher cannot score: {error}") from None

    async def _check(self, server: Server) -> None:
        if not server.launch:  # one that the job serves was checked with the config
            await asyncio.to_thread(self._check_tokens, server.name, self.settings.tokenizer or server.model_path)

    def _check_tokens(self, url: str, path: str | None) -> None:
        try:
            folder = model_folder(path or "/", TOKENIZER_FILES)
        except InputError:
            raise InputError(
                f"algorithm.distillation.tokenizer: the teacher at {url} serves {path}, which cannot be read here, so "
                "its vocabulary cannot be compared with the policy's; name a copy of its config and tokenizer"
            ) from None
        try:
            for caution in inspect_teacher(folder, self.config, self.fleet.model):
                log.warning(caution)
        except InputError as error:
            raise InputError(f"algorithm.distillation.teacher: {url}: {error}") from None
        self.folders |= {folder}


@functools.cache
def _endings(folder: Path) -> set[int]:
    size = vocab_size_of(folder)
    return {token for token in end_ids_of(folder) if 0 <= token < size}  # any other id would kill the server
