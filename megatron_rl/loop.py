"""The training loop. Every rank runs it; only rank 0 holds batches and writes logs."""

import logging

from megatron_rl.job import Job
from megatron_rl.runtime.errors import RolloutFailed
from megatron_rl.tracking.performance import timed

log = logging.getLogger("megatron_rl")


def train(job: Job) -> None:
    try:
        stop_reason = run_steps(job)
    except RolloutFailed as error:
        job.save_before_failing(error)
        raise
    if stop_reason:
        job.close("stopped")
        log.info(f"stopped, since {stop_reason}; launch again to resume")
    else:
        job.progress.require(job.config.run.steps)  # also where this launch had no step left
        job.export()
        job.close("finished")
        log.info(f"finished; the weights are in {job.path / 'hf'}")


def run_steps(job: Job) -> str | None:
    """Returns the reason for stopping early, if there is one."""
    config, sampling = job.config, job.sampling
    sampling.weights.sync(job.resumed_step)
    if job.resumed_step == 0 and config.evaluates_after(0):
        job.log(0, {}, evaluation=sampling.source.evaluate())

    for step in range(job.resumed_step + 1, config.run.steps + 1):
        times: dict[str, float] = {}
        with timed(times, "time/rollout"):
            with timed(times, "time/trainer_idle"):
                batch = sampling.source.collect(step)  # with rollout.max_staleness, later steps begin here too
            sampling.gpu_turns.give_to_trainer()
            sampling.gap.check_each_server(step, batch)
        with timed(times, "time/train"):
            metrics = job.train(step, batch)
        sampling.gap.check_update(step, metrics)
        evaluation = None
        try:
            with timed(times, "time/sync"):
                sampling.weights.sync(step)
            if config.evaluates_after(step):
                with timed(times, "time/eval"):
                    evaluation = sampling.source.evaluate()
        finally:  # the update stands, and can be saved, even if the servers are lost
            times["time/step"] = times["time/rollout"] + times["time/train"] + times["time/sync"]
            job.log(step, metrics | times, batch, evaluation)

        job.progress.require(step)
        stop_reason = job.stop_reason()
        if job.checkpoint_is_due(step) or stop_reason:
            job.saver.save()
        if stop_reason and step < config.run.steps:
            return stop_reason
    return None
