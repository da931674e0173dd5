"""From a step's trajectories to minibatches of sequences, with the columns that need no model."""

from megatron_rl.algorithms.advantages import group_advantages
from megatron_rl.config.schema import Aggregation, AlgorithmConfig
from megatron_rl.data.sequence import Sequence, merge_turns
from megatron_rl.data.trajectory import Trajectory, by_group


def training_sequences(trajectories: list[Trajectory], algorithm: AlgorithmConfig) -> list[Sequence]:
    """Gives them in the order of their minibatches, with the columns `advantages`, `weights` and `scales`."""
    groups = by_group(trajectories)
    minibatches = min(algorithm.minibatches, len(groups))  # failed episodes can leave a live step short of groups
    sequences: list[Sequence] = []
    trajectory_number = 0
    for minibatch in range(minibatches):
        first = len(sequences)
        for group in range(len(groups) * minibatch // minibatches, len(groups) * (minibatch + 1) // minibatches):
            rewards = [[turn.reward for turn in trajectory.turns] for trajectory in groups[group]]
            advantages = group_advantages(algorithm.advantage, rewards, algorithm.gamma)
            for trajectory, by_turn in zip(groups[group], advantages):
                weights = [float(turn.keep) for turn in trajectory.turns]
                for sequence in merge_turns(trajectory, advantages=by_turn, weights=weights):
                    sequence.minibatch, sequence.group, sequence.trajectory = minibatch, group, trajectory_number
                    sequences.append(sequence)
                trajectory_number += 1
        normalise(sequences[first:], algorithm.aggregation)
    return sequences


def normalise(minibatch: list[Sequence], aggregation: Aggregation) -> None:
    """Sets `scales`, by which each token's loss is multiplied before all are summed.

    This is the one place that normalises the loss. It sees the whole minibatch, before any split or skip.
    """
    turns = sum(len(sequence.turn_lengths) for sequence in minibatch)
    tokens = sum(sequence.target_count for sequence in minibatch)

    def divisor(turn_length: int) -> int:
        if aggregation == "token_mean":
            return tokens
        return turns if aggregation == "seq_mean_token_sum" else turns * turn_length

    for sequence in minibatch:
        sequence.set_by_turn("scales", [1 / divisor(length) for length in sequence.turn_lengths])
