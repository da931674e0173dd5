"""The training loop. Every rank runs it; only rank 0 holds batches and writes logs."""

import logging

from megatron_rl.job import Job

log = logging.getLogger("megatron_rl")


def train(job: Job) -> None:
    config, source = job.config, job.source
    source.sync(job.resumed_step)
    if job.resumed_step == 0 and config.evaluates_after(0):
        job.log(0, {}, evaluation=source.evaluate(0))

    for step in range(job.resumed_step + 1, config.run.steps + 1):
        times: dict[str, float] = {}
        with job.timed(times, "time/step"):
            with job.timed(times, "time/rollout"):
                # With rollout.max_staleness above 0, this also sets later steps sampling.
                batch = source.collect(step)
            with job.timed(times, "time/train"):
                metrics = job.update(step, batch)
            source.verify(step, metrics["rollout/logprob_gap"], metrics["rollout/staleness"])
            with job.timed(times, "time/sync"):
                source.sync(step)
        evaluation = None
        if config.evaluates_after(step):
            with job.timed(times, "time/eval"):
                evaluation = source.evaluate(step)
        job.log(step, metrics | times, batch, evaluation)

        last, stop_reason = step == config.run.steps, job.stop_reason()
        if stop_reason or (config.checkpoint.every and (last or step % config.checkpoint.every == 0)):
            job.save(step, batch)
        if stop_reason and not last:
            job.close("stopped")
            log.info(f"stopped after step {step}, since {stop_reason}; launch again to resume")
            return

    job.export()
    job.close("finished")
    log.info(f"finished; the weights are in {job.path / 'hf'}")
