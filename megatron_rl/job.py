"""Puts a training job together: ranks, run folder, rollout source, policy and checkpoints."""

import logging
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from megatron_rl.algorithms.schedule import learning_rate
from megatron_rl.checkpoints.checkpoint_folder import Manifest
from megatron_rl.checkpoints.resume import Origin, find_checkpoint
from megatron_rl.data.batch import Batch
from megatron_rl.models.families import read_architecture
from megatron_rl.models.hf_folder import EXPORT_BYTES
from megatron_rl.models.hub import download_model
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.policy.startup import start_engine
from megatron_rl.policy.update import Updater
from megatron_rl.preflight import Preflight
from megatron_rl.rollout.replay import Replay
from megatron_rl.rollout.source import Source
from megatron_rl.runtime import watchdog
from megatron_rl.runtime.errors import RolloutFailed, RunError, counted
from megatron_rl.runtime.world import World
from megatron_rl.tracking import performance
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.tracker import Tracker

log = logging.getLogger("megatron_rl")
MAX_STEPS_WITHOUT_UPDATE = 10


class Job:
    def __init__(self, checked: Preflight, world: World) -> None:
        config = self.config = checked.config
        self.world, self.path, self.signalled, self.told_of_sharing = world, Path(config.run.dir), False, False
        self.unsaved: Manifest | None = None  # set while the weights are those of a logged step with no checkpoint
        signal.signal(signal.SIGTERM, self._on_sigterm)
        world.on_leader(lambda: download_model(config.model.path))
        folder = download_model(config.model.path)  # cached by now, unless this node has a disk of its own
        self.origin = _origin(checked, WeightFiles(folder, read_architecture(folder)), world)
        self.fingerprint, self.steps_without_update = self.origin.fingerprint, 0

        template_date = checked.task.template_date if checked.task else None
        run_folder = RunFolder(config, self.fingerprint, template_date) if world.is_leader else None
        checkpoint, manifest = find_checkpoint(config, world, self.origin) or (None, None)
        self.resumed_step = manifest.step if manifest else 0
        facts = {"device": performance.device_name(world.device), "ranks": world.size}
        self.tracker = Tracker(run_folder, self.resumed_step, facts) if run_folder else None
        world.barrier()
        (self.path / "logs").mkdir(parents=True, exist_ok=True)

        self.source = self._start_source(checked, folder, manifest.prompts_taken if manifest else 0)
        self.engine = start_engine(
            world, folder, config.model, config.parallel, config.train, config.optimizer, config.rollout.temperature
        )
        # Only now: importing Megatron on a cold file system can outlast a short timeout.
        watchdog.watch_progress(self.path / "logs" / f"rank-{world.rank}.log", config.run.timeout_seconds)
        log.info(f"back end: {world.device.type}, {self.engine.backend.description}")
        self.updater = Updater(self.engine, config.algorithm)
        from megatron_rl.checkpoints.checkpoint import Checkpoints  # imports Megatron, which the engine has readied

        self.checkpoints = Checkpoints(self.engine, self.path / "checkpoints", config.checkpoint)
        if checkpoint and manifest:
            self.checkpoints.load(checkpoint, manifest)
            log.info(f"resumed from {checkpoint}")
        self.source.connect(self.engine)

    def update(self, step: int, batch: Batch | None) -> dict[str, float]:
        config, started, self.unsaved = self.config, time.perf_counter(), None
        torch.manual_seed((config.run.seed + step * 1_000_003) % 2**63)  # a user's loss may draw random numbers
        updates_before = self.engine.optimizer.updates
        trace_file = self.path / "profiles" / f"step-{step}-rank-{self.world.rank}.json"
        with performance.trace(trace_file) if step in config.train.profile_steps else nullcontext():
            lr = learning_rate(config.optimizer, step, config.run.steps)
            metrics = self.updater(batch.trajectories if batch else None, lr)
        seconds = time.perf_counter() - started
        skipped = self.engine.optimizer.updates == updates_before
        self.steps_without_update = self.steps_without_update + 1 if skipped else 0
        metrics = self.world.broadcast(batch.metrics(step) if batch else None) | metrics
        metrics |= performance.update_performance(self.engine, seconds)
        if config.train.share_prefixes and not metrics["perf/shared_token_fraction"] and not self.told_of_sharing:
            self.told_of_sharing = True
            log.info(f"step {step}: sharing prefixes would save under 5% of the tokens, so sequences are packed flat")
        return metrics | {"perf/tokens_per_second": metrics["rollout/tokens"] / seconds}

    def log(
        self, step: int, metrics: dict[str, float], batch: Batch | None = None, evaluation: Batch | None = None
    ) -> None:
        self.checkpoints.raise_failure()
        if self.tracker:
            self.tracker.log(step, metrics, batch, evaluation)
        if step:
            config, updates, taken = self.config, self.engine.optimizer.updates, batch.prompts_taken if batch else 0
            self.unsaved = Manifest(step, updates, taken, config.run.seed, self.fingerprint, config.model.dtype)

    def require_progress(self, step: int) -> None:
        """A run in which the weights no longer change must not end as a success, nor take a week to end."""
        idle, last = self.steps_without_update, step == self.config.run.steps
        nothing_trained = not self.engine.optimizer.updates or idle == step - self.resumed_step > 0
        if idle >= MAX_STEPS_WITHOUT_UPDATE or (last and nothing_trained):
            raise RunError(
                f"every update of the last {counted(idle or step, 'step')} was skipped, since its gradient was not "
                "finite, so nothing was trained. Look for NaN or overflow in algorithm.loss_fn, and for huge rewards"
            )

    def stop_reason(self) -> str | None:
        reason = "SIGTERM arrived" if self.world.any(self.signalled) else None
        if self.tracker:
            reason = "the STOP file appeared" if (self.path / "STOP").exists() else self.tracker.stop_reason or reason
        return self.world.broadcast(reason)

    def save(self) -> None:
        """The last logged step, unless it is saved already."""
        manifest, self.unsaved = self.unsaved, None
        if manifest:
            self.source.hand_devices_to_trainer()
            self.checkpoints.save(manifest, self.origin.up_to(manifest.step))

    def save_before_failing(self, error: RolloutFailed) -> None:
        if self.tracker:
            self.tracker.log_failures(error.failures)
        if self.unsaved:
            log.info(
                f"sampling cannot go on; saving step {self.unsaved.step} first, so that a new launch resumes there"
            )
        self.save()
        self.checkpoints.wait()

    def export(self) -> None:
        self.source.hand_devices_to_trainer()
        bucket_mib = self.config.sync.bucket_mib
        self.engine.export(self.path / "hf", bucket_mib * 2**20 if bucket_mib else EXPORT_BYTES)

    def close(self, status: str) -> None:
        self.checkpoints.close()
        self.source.close()
        if self.tracker:
            (self.path / "STOP").unlink(missing_ok=True)
            self.tracker.close(status)
        self.engine.close()
        watchdog.stop_watching_progress()

    def _on_sigterm(self, *_: object) -> None:
        self.signalled = True

    def _start_source(self, checked: Preflight, folder: Path, prompts_taken: int) -> Source:
        if self.config.rollout.replay or self.resumed_step == self.config.run.steps:
            return Replay(checked.replay)
        from megatron_rl.rollout.live import LiveRollouts

        task, checked.task = checked.task, None  # the rollout process keeps the only copy
        return LiveRollouts(self.world, self.config, folder, task, prompts_taken)


def _origin(checked: Preflight, files: WeightFiles, world: World) -> Origin:
    digests = {"weights": files.verify(world)}
    if checked.task:
        digests |= {"prompts": checked.task.train.digest, "template": checked.task.template_digest}
    return Origin(files.fingerprint(), digests, checked.replay)
