"""Leaves out the prompts that the policy has learnt to solve, under rollout.retire_pass_rate.

The set changes only when a batch goes to the trainer, so a checkpoint holds exactly what its steps have found.
"""

from collections.abc import Callable
from itertools import islice

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import RetiredPrompts
from megatron_rl.episodes.group import Group, by_source, undecided_sources
from megatron_rl.prompts.mixture import Mixture, Pick
from megatron_rl.runtime import log


class Retirement:
    def __init__(
        self, config: Config, prompts: Mixture, before: RetiredPrompts | None, fits: Callable[[Pick], bool]
    ) -> None:
        self.config = config
        self.prompts = prompts
        self.fits = fits
        self.data = " ".join(part.prompts.digest for part in prompts.parts)
        self.rows: set[int] = set()  # indices into all of the prompts
        self.warnings: set[str] = set()
        if before and before.data != self.data:
            log.info("data.train has changed, so no prompt stays retired")
        elif before:
            self.rows = set(before.rows)
            self._keep_enough()

    def __contains__(self, pick: Pick) -> bool:
        return self.prompts.everything.index_of(pick) in self.rows

    @property
    def remaining(self) -> int:
        return len(self.prompts) - len(self.rows)

    def judge(self, picks: list[Pick], played: list[Group]) -> RetiredPrompts:
        """An episode without a score counts as wrong. Returns all that is retired, for a checkpoint."""
        undecided = undecided_sources(by_source(played), self.config.reward)
        for source in undecided:
            self._warn_once(
                f"the scores of {source} do not say which episodes are right, so rollout.retire_pass_rate passes over "
                "them; have the reward return an `acc`, or set reward.right_key or reward.right_from"
            )
        for pick, group in zip(picks, played):
            pass_rate = sum(episode.right for episode in group.scored) / len(group.episodes)
            if group.source not in undecided and pass_rate >= (self.config.rollout.retire_pass_rate or 1):
                self.rows.add(self.prompts.everything.index_of(pick))
        self._keep_enough()
        return RetiredPrompts(self.data, sorted(self.rows))

    def _keep_enough(self) -> None:
        """A weighted source keeps its share of every step, so each must have prompts left."""
        prompts = self.prompts
        needed = self.config.rollout.prompts_per_step
        first = 0
        for pool in prompts.by_source if prompts.weights else [prompts.everything]:
            rows = range(first, first + len(pool))
            first = rows.stop
            usable = (row for row in rows if row not in self.rows and self._can_be_trained(row))
            if len(list(islice(usable, needed))) < needed and not self.rows.isdisjoint(rows):
                self.rows.difference_update(rows)
                paths = ", ".join(dict.fromkeys(str(part.source.path) for part in pool.parts))
                self._warn_once(
                    f"fewer than a step's {needed} prompts of {paths} are unsolved, so its retired prompts are sampled "
                    "again; the policy needs harder ones"
                )

    def _can_be_trained(self, row: int) -> bool:
        pick = self.prompts.everything.pick(row)
        return not pick.lacks_answer and self.fits(pick)

    def _warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning(message)
