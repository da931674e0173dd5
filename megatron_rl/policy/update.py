"""One training step: from rank 0's trajectories to updated weights on all ranks."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch

from megatron_rl.algorithms.batch import TrainTurn, has_gradient, training_turns, worth_scoring
from megatron_rl.algorithms.corrections import accepted_tokens, kl_adjustment
from megatron_rl.algorithms.loss_config import bind_loss
from megatron_rl.algorithms.objective import Objective
from megatron_rl.config.schema import AlgorithmConfig
from megatron_rl.data.packing import deal_to_replicas
from megatron_rl.data.trajectory import Trajectory, Turn
from megatron_rl.policy.statistics import Statistics

if TYPE_CHECKING:
    from megatron_rl.policy.engine import Engine


class Updater:
    def __init__(self, engine: "Engine", algorithm: AlgorithmConfig) -> None:
        """Create it before a checkpoint is loaded: the KL reference is the weights that the engine has now."""
        self.engine, self.algorithm, self.world = engine, algorithm, engine.world
        self.loss = bind_loss(algorithm.loss_fn, algorithm.loss_fn_config)
        self.objective = Objective(self.loss, algorithm.entropy_coef, algorithm.correction.max_weight)
        if algorithm.kl_penalty_coef:
            engine.freeze_reference()

    def __call__(self, trajectories: list[Trajectory] | None, lr: float) -> dict[str, float]:
        """Only rank 0 passes trajectories. Every rank gets the metrics."""
        turns, minibatches = self._distribute(trajectories)
        self._fix_old_logprobs(turns, minibatches)
        metrics = self._adjust_for_kl(turns) | self._reject(turns)
        if self.engine.train.skip_zero_gradient:
            turns = [turn for turn in turns if turn.probe or has_gradient(turn, self.loss, self.algorithm)]
        statistics, norms = Statistics(self.world), []
        for minibatch in range(minibatches):
            self.engine.accumulate([turn for turn in turns if turn.minibatch == minibatch], self.objective, statistics)
            norms.append(self.engine.optim_step(lr))
        metrics = statistics.metrics() | metrics
        return metrics | {
            "train/loss": metrics["train/loss"] / minibatches,
            "train/grad_norm": sum(norms) / minibatches,
            "train/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "train/lr": lr,
        }

    def _distribute(self, trajectories: list[Trajectory] | None) -> tuple[list[TrainTurn], int]:
        engine, shares = self.engine, None
        if trajectories is not None:
            turns = training_turns(trajectories, self.algorithm)
            minibatches = turns[-1].minibatch + 1
            if engine.train.skip_zero_gradient:
                turns = worth_scoring(turns, self.loss, self.algorithm)
            dealt = deal_to_replicas(turns, len(engine.replica_ranks), engine.architecture, engine.train.share_prefixes)
            shares = [(own, minibatches) for own in dealt]
        return self.world.scatter(shares, engine.replica_ranks)

    def _fix_old_logprobs(self, turns: list[TrainTurn], minibatches: int) -> None:
        """The first minibatch's update sees the step's starting weights anyway, and so needs no pass of its own."""
        algorithm = self.algorithm
        needed_first = bool(algorithm.kl_penalty_coef) or algorithm.correction.rejects
        if algorithm.old_logprobs == "trainer" and (needed_first or minibatches > 1):
            needy = [turn for turn in turns if needed_first or turn.minibatch > 0]
            for turn, logprobs in zip(needy, self.engine.logprobs(needy)):
                turn.old_logprobs = logprobs

    def _adjust_for_kl(self, turns: list[TrainTurn]) -> dict[str, float]:
        if not self.algorithm.kl_penalty_coef:
            return {}
        with self.engine.reference_weights():
            gaps = [turn.old_logprobs - reference for turn, reference in zip(turns, self.engine.logprobs(turns))]
        mean = self._token_mean(gaps)
        for turn, gap in zip(turns, gaps):
            turn.advantage = turn.advantage + kl_adjustment(self.algorithm.kl_penalty_coef, gap, mean)
        return {"train/kl": mean}

    def _reject(self, turns: list[TrainTurn]) -> dict[str, float]:
        if not self.algorithm.correction.rejects:
            return {"train/rejected_fraction": 0.0}
        trajectories: dict[int, list[TrainTurn]] = defaultdict(list)
        for turn in turns:
            trajectories[turn.trajectory].append(turn)
        rejected = []
        for members in trajectories.values():
            log_ratios = [np.subtract(turn.old_logprobs, turn.sampler_logprobs) for turn in members]  # type: ignore[arg-type]
            for turn, accepted in zip(members, accepted_tokens(self.algorithm.correction, log_ratios)):
                turn.weight = turn.weight * accepted
                rejected.append(~accepted)
        return {"train/rejected_fraction": self._token_mean(rejected)}

    def _token_mean(self, values: list[np.ndarray]) -> float:
        """Over all replicas."""
        own = [sum(float(part.sum(dtype=np.float64)) for part in values), sum(map(len, values))]
        total, count = self.world.reduce(torch.tensor(own, dtype=torch.float64) * self.engine.leads_replica).tolist()
        return total / count


def logprob_gaps(engine: "Engine", sampled: dict[str, list[Turn]]) -> dict[str, float]:
    """The mean absolute trainer-minus-sampler logprob of each named list of turns. Every rank passes all of them."""
    own = list(sampled)[engine.replica :: len(engine.replica_ranks)]
    scored = iter(engine.logprobs([TrainTurn(turn.prompt, turn.response) for name in own for turn in sampled[name]]))
    engine.take_work()  # which is no part of an update's
    differences = {name: np.concatenate([next(scored) - turn.logprobs for turn in sampled[name]]) for name in own}
    gaps = engine.world.all_gather({name: float(np.abs(values).mean()) for name, values in differences.items()})
    return {name: gap for part in gaps for name, gap in part.items()}
