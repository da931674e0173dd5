"""From an episode's score to its reward, and to whether it ties with others."""

from megatron_rl.config.schema import Config, RolloutConfig
from megatron_rl.episodes.episode import Episode
from megatron_rl.runtime.errors import RunError


def penalise_length(episode: Episode, rollout: RolloutConfig) -> None:
    trajectory = episode.trajectory
    for turn in trajectory.turns:
        if turn.truncated and rollout.truncated == "penalize":
            turn.reward -= rollout.truncation_penalty
        if turn.truncated and rollout.truncated == "mask":
            turn.keep = False
        if buffer := rollout.overlong_buffer_tokens:
            tokens_in_buffer = max(len(turn.response) - (rollout.max_new_tokens - buffer), 0)
            turn.reward -= rollout.overlong_penalty * tokens_in_buffer / buffer
    if rollout.overlong_buffer_tokens or rollout.truncated == "penalize":
        penalty = episode.score - trajectory.reward
        trajectory.metrics = {"score": episode.score, "length_penalty": penalty} | trajectory.metrics


def part(episode: Episode, key: str | None) -> float:
    """An episode without that part has its score stand for it, since sources may have different rewards."""
    if key == "reward":
        return episode.trajectory.reward
    return episode.score if key in (None, "score") else episode.trajectory.metrics.get(str(key), episode.score)


def all_tie(episodes: list[Episode], key: str) -> bool:
    return len({part(episode, key) for episode in episodes}) <= 1


class NamedParts:
    """Makes sure that the parts of the score which the config names exist, so that none is misspelt in silence."""

    def __init__(self, config: Config, for_training: bool) -> None:
        named = {"rollout.tie_key": config.rollout.tie_key} if for_training else {}
        named |= {"reward.right_key": config.reward.right_key}
        self.unseen = {key: name for key, name in named.items() if name and name not in ("reward", "score")}
        skips_a_reward = config.reward.group_fn and not for_training
        self.has_one_reward = not skips_a_reward and not any(source.reward for source in config.sources)

    def require(self, episodes: list[Episode]) -> list[str]:
        """With several rewards a batch may rightly lack a part, so then it returns warnings, once."""
        names = {name for episode in episodes for name in episode.trajectory.metrics} | {"score"}
        problems = [
            f"{key}: no episode's score has a part {name}; use one of {', '.join(sorted(names))}"
            for key, name in self.unseen.items()
            if name not in names
        ]
        self.unseen = {}
        if problems and self.has_one_reward:
            raise RunError("\n".join(problems))
        return problems
