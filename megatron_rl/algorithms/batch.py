"""From a step's trajectories to the turns that are trained, each with its advantage and its share of the loss."""

from dataclasses import dataclass

import numpy as np

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.algorithms.loss_config import Loss
from megatron_rl.config.schema import AlgorithmConfig
from megatron_rl.data.trajectory import Trajectory, by_group

PROBE_TURNS = 2


@dataclass(eq=False)
class TrainTurn:
    prompt: np.ndarray
    response: np.ndarray
    advantage: float | np.ndarray = 0.0  # arrays have one value for each response token
    weight: float | np.ndarray = 1.0  # 0 where dropped or rejected
    scale: float = 0.0  # one over the aggregation's divisor
    sampler_logprobs: np.ndarray | None = None
    old_logprobs: np.ndarray | None = None  # None stands for the update's own detached logprobs
    group: int = 0
    trajectory: int = 0
    minibatch: int = 0
    probe: bool = False  # scored even without a gradient, so that the step's metrics always exist


def normalise(minibatch: list[TrainTurn], aggregation: str) -> None:
    """The one place that normalises the loss. It sees the whole minibatch, before any split or skip."""
    tokens = sum(len(turn.response) for turn in minibatch)
    for turn in minibatch:
        divisor = {
            "token_mean": tokens,
            "seq_mean_token_sum": len(minibatch),
            "seq_mean_token_mean": len(minibatch) * len(turn.response),
        }[aggregation]
        turn.scale = 1 / divisor


def training_turns(trajectories: list[Trajectory], algorithm: AlgorithmConfig) -> list[TrainTurn]:
    groups = by_group(trajectories)
    parts = min(algorithm.minibatches, len(groups))  # failed episodes can leave a live step short of groups
    result: list[TrainTurn] = []
    for part in range(parts):
        start = len(result)
        for index in range(len(groups) * part // parts, len(groups) * (part + 1) // parts):
            rewards = [[turn.reward for turn in member.turns] for member in groups[index]]
            advantages = group_advantages(algorithm.advantage, rewards, algorithm.gamma)
            for member, row in zip(groups[index], advantages):
                first = len(result)
                result += [
                    TrainTurn(
                        turn.prompt,
                        turn.response,
                        advantage,
                        weight=float(turn.keep),
                        sampler_logprobs=turn.logprobs,
                        old_logprobs=turn.logprobs if algorithm.old_logprobs == "rollout" else None,
                        group=index,
                        trajectory=first,
                        minibatch=part,
                    )
                    for turn, advantage in zip(member.turns, row)
                ]
        normalise(result[start:], algorithm.aggregation)
    return result


def has_gradient(turn: TrainTurn, loss: Loss, algorithm: AlgorithmConfig) -> bool:
    needs_advantage = loss.vanishes_without_advantage and not algorithm.entropy_coef
    return bool(np.any(turn.weight) and (np.any(turn.advantage) or not needs_advantage))


def worth_scoring(turns: list[TrainTurn], loss: Loss, algorithm: AlgorithmConfig) -> list[TrainTurn]:
    """Marks the probes, and drops the turns that neither have a gradient nor decide another turn's."""
    alive = {turn for turn in turns if has_gradient(turn, loss, algorithm)}
    first = [turn for turn in turns if turn.minibatch == 0]
    for turn in ([turn for turn in first if turn in alive] or first)[:PROBE_TURNS]:
        turn.probe = True
        alive.add(turn)
    if algorithm.kl_penalty_coef:
        return turns
    if algorithm.correction.reject_level == "trajectory":
        whole = {turn.trajectory for turn in alive}
        return [turn for turn in turns if turn.trajectory in whole]
    return [turn for turn in turns if turn in alive]
