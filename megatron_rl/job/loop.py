"""The training loop. Every rank runs it; only rank 0 holds batches and writes logs."""

from megatron_rl.job.job import Job
from megatron_rl.runtime import log
from megatron_rl.runtime.errors import RolloutFailed
from megatron_rl.tracking.performance import timed


def train(job: Job) -> None:
    try:
        _train(job)
    except Exception:
        job.note_failure()
        raise


def _train(job: Job) -> None:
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
    config = job.config
    feed = job.feed
    feed.publish(job.resumed_step)
    if job.lacks_its_evaluation():
        job.log_the_rest(job.resumed_step, {}, feed.evaluate())
        job.keep_if_best(job.resumed_step)
    for step in range(job.resumed_step + 1, config.run.steps + 1):
        times: dict[str, float] = {}
        with timed(times, "time/rollout"):
            with timed(times, "time/trainer_idle"):
                batch = feed.next_batch(step)  # groups for later steps may start here too
            feed.free_devices()
            feed.check_batch(step, batch)
        with timed(times, "time/train"):
            metrics = job.train(step, batch)
        feed.check_update(step, metrics)
        job.log_update(step, metrics | times, batch)
        evaluation = None
        try:
            job.progress.require(step)
            if job.saver.is_due(step) or job.stop_reason():  # first, since the job may be ended at any time
                job.saver.save()
            with timed(times, "time/sync"):
                times.update(feed.publish(step))
            if config.evaluates_after(step):
                with timed(times, "time/eval"):
                    evaluation = feed.evaluate()
        finally:  # the update stands, and can be saved, even if the servers are lost
            times["time/step"] = times["time/rollout"] + times["time/train"] + times.get("time/sync", 0)
            job.log_the_rest(step, times, evaluation)

        job.keep_if_best(step)
        if stop_reason := job.stop_reason():
            job.saver.save()
            if step < config.run.steps:
                return stop_reason
    return None
