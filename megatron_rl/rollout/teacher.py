"""The teacher of on-policy distillation: servers that are never synced, and that score what the policy has sampled."""

import asyncio
import logging
from pathlib import Path

from megatron_rl.config.schema import Config
from megatron_rl.data.sequence import merge_turns
from megatron_rl.data.trajectory import Trajectory
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.hub import TOKENIZER_FILES, model_folder
from megatron_rl.planning.reference import require_same_tokens
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.servers.fleet import Affinity, Fleet
from megatron_rl.servers.server import Launch

log = logging.getLogger("megatron_rl")


class Teacher:
    def __init__(self, config: Config, targets: list[str | Launch], admin_key: str, policy: Architecture) -> None:
        self.config, self.fleet = config, Fleet(config, targets, admin_key, policy, is_teacher=True)

    async def start(self, policy_folder: Path) -> None:
        for name, reason in (await self.fleet.started()).items():
            log.warning(f"beginning without {name}, which is taken in if it comes up: {reason}")
        settings = self.config.algorithm.distillation
        for server in self.fleet.servers if settings.urls else ():
            if server.incarnation:
                await asyncio.to_thread(
                    self._check_tokens, server.name, settings.tokenizer or server.model_path, policy_folder
                )

    async def score(self, trajectory: Trajectory) -> None:
        """Gives each turn its `teacher_logprobs`. Turns that extend each other take one request."""
        affinity, turns = Affinity(), iter(trajectory.turns)
        for sequence in merge_turns(trajectory):
            first = int(sequence.mask.argmax())
            try:
                logprobs = await self.fleet.score(sequence.tokens.tolist(), first, affinity)
            except RunError as error:
                raise RunError(f"the teacher cannot score: {error}") from None
            for own in sequence.split_by_turn(logprobs[sequence.mask[first:]]):
                next(turns).columns["teacher_logprobs"] = own

    def _check_tokens(self, url: str, path: str | None, policy_folder: Path) -> None:
        try:
            folder = model_folder(path or "/", TOKENIZER_FILES)
        except InputError:
            raise InputError(
                f"algorithm.distillation.tokenizer: the teacher at {url} serves {path}, which cannot be read here, so "
                "its vocabulary cannot be compared with the policy's; name a copy of its config and tokenizer"
            ) from None
        try:
            require_same_tokens(folder, policy_folder, self.fleet.model)
        except InputError as error:
            raise InputError(f"algorithm.distillation.teacher: {url}: {error}") from None
