"""The metrics of an evaluation, over all its prompts and for each source."""

import math
from statistics import fmean

from megatron_rl.algorithms.pass_rates import majority_is_right, pass_at, reported_ks, standard_error
from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Evaluation, mean_metrics
from megatron_rl.rollout.batch_report import by_source, tolerable_failures
from megatron_rl.rollout.groups import Group
from megatron_rl.tasks.given_answer import given_answer


def make_evaluation(played: list[Group], config: Config, logs_sources: bool) -> Evaluation:
    failures, samples = tolerable_failures(played, config.reward.max_failure_rate), config.eval.samples_per_prompt
    episodes = [episode for group in played for episode in group.episodes]
    metrics = _summary("eval", [group for group in played if group.scored], samples)
    metrics["eval/failed_episodes"] = float(len(failures))
    metrics["eval/context_full_fraction"] = fmean(episode.context_full for episode in episodes)
    for source, groups in by_source(played).items() if logs_sources else ():
        metrics |= _summary(f"eval/{source}", groups, samples)
    return Evaluation(metrics, [group.record(episode) for group in played for episode in group.episodes], failures)


def _summary(prefix: str, groups: list[Group], samples: int) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    values = mean_metrics(trajectories) | {
        "reward": fmean(trajectory.reward for trajectory in trajectories),
        "prompts": len(groups),
        "response_tokens_mean": fmean(len(turn.response) for turn in turns),
        "truncated_fraction": fmean(turn.truncated for turn in turns),
        "turns_mean": len(turns) / len(trajectories),
    }
    # A prompt's samples go together, so the error comes from the spread between prompts.
    if math.isfinite(error := standard_error([fmean(own.reward for own in group.trajectories) for group in groups])):
        values["reward_stderr"] = error
    counts = [(len(group.scored), sum(episode.right for episode in group.scored)) for group in groups]
    for k in reported_ks(samples):
        if chances := [pass_at(k, scored, right) for scored, right in counts if scored >= k]:
            values[f"pass@{k}"] = fmean(chances)
    if samples > 1 and (votes := [_majority(group) for group in groups if _has_answers(group)]):
        values[f"maj@{samples}"] = fmean(votes)
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _has_answers(group: Group) -> bool:
    return group.problem.answer is not None or any("pred" in episode.texts for episode in group.scored)


def _majority(group: Group) -> float:
    answers = [given_answer(episode.response, episode.texts) for episode in group.scored]
    return majority_is_right(answers, [episode.right for episode in group.scored])
