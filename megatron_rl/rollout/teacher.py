"""The teacher of on-policy distillation: servers that are never synced, and that score what the policy has sampled."""

import asyncio
import logging

from megatron_rl.config.schema import Config
from megatron_rl.data.sequence import merge_turns
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.hub import TOKENIZER_FILES, model_folder
from megatron_rl.planning.reference import inspect_teacher
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.client import WrongKey
from megatron_rl.servers.fleet import Affinity, Fleet
from megatron_rl.servers.server import Launch, Server

log = logging.getLogger("megatron_rl")


class Teacher:
    def __init__(self, config: Config, targets: list[str | Launch], admin_key: str, policy: Architecture) -> None:
        self.config, self.settings = config, config.algorithm.distillation
        # Someone else's server has no need of the key that can replace the policy's weights.
        self.fleet = Fleet(config, targets, "" if self.settings.urls else admin_key, policy, self._check)
        # Each request that waits in the fleet polls it, so a backlog waits here.
        self.requests = asyncio.Semaphore(len(targets) * config.server.max_concurrent_requests)

    async def start(self) -> None:
        try:
            missing = await self.fleet.started()
        except WrongKey:
            raise InputError(
                "algorithm.distillation.teacher: a teacher is sent no key, and asks for one; start it without --api-key"
            ) from None
        for name, reason in missing.items():
            log.warning(f"beginning without {name}, which is taken in if it comes up: {reason}")

    async def score(self, trajectory: Trajectory) -> None:
        """Gives each turn its `teacher_logprobs`. Turns that extend each other take one request."""
        affinity, turns = Affinity(), iter(trajectory.turns)
        for sequence in merge_turns(trajectory):
            first = int(sequence.mask.argmax())
            try:
                async with self.requests:
                    logprobs = await self.fleet.score(sequence.tokens.tolist(), first, affinity)
            except (InputError, RunError) as error:
                raise RunError(f"the teacher cannot score: {error}") from None
            for own in sequence.split_by_turn(logprobs[sequence.mask[first:]]):
                next(turns).columns["teacher_logprobs"] = own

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
