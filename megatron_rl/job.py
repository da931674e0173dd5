"""Puts a training job together: ranks, run folder, rollout source, policy and checkpoints."""

import logging
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from megatron_rl import watchdog
from megatron_rl.algorithms.schedule import learning_rate
from megatron_rl.config.architecture import download_model, read_architecture
from megatron_rl.errors import InputError, RolloutFailed
from megatron_rl.policy import checkpoint_folder
from megatron_rl.policy.checkpoint_folder import Manifest
from megatron_rl.policy.hf_folder import EXPORT_BYTES, WeightFiles
from megatron_rl.policy.startup import start_engine
from megatron_rl.policy.update import Updater
from megatron_rl.preflight import Preflight
from megatron_rl.rollout.replay import Replay
from megatron_rl.rollout.source import Batch, Source
from megatron_rl.tracking import performance
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.tracker import Tracker
from megatron_rl.world import World

log = logging.getLogger("megatron_rl")


class Job:
    def __init__(self, checked: Preflight, world: World) -> None:
        config = self.config = checked.config
        self.world, self.path, self.signalled, self.told_of_sharing = world, Path(config.run.dir), False, False
        self.unsaved: Manifest | None = None  # set while the weights are those of a logged step with no checkpoint
        signal.signal(signal.SIGTERM, self._on_sigterm)
        world.on_leader(lambda: download_model(config.model.path))
        folder = download_model(config.model.path)  # cached by now, unless this node has a disk of its own
        self.fingerprint = WeightFiles(folder, read_architecture(folder)).fingerprint()

        run_folder = RunFolder(config, self.fingerprint) if world.is_leader else None
        checkpoint, manifest = self._find_checkpoint()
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
        from megatron_rl.policy.checkpoint import Checkpoints  # imports Megatron, which the engine has readied

        self.checkpoints = Checkpoints(self.engine, self.path / "checkpoints", config.checkpoint)
        if checkpoint and manifest:
            self.checkpoints.load(checkpoint, manifest)
            log.info(f"resumed from {checkpoint}")
        self.source.connect(self.engine)

    def update(self, step: int, batch: Batch | None) -> dict[str, float]:
        config, started, self.unsaved = self.config, time.perf_counter(), None
        torch.manual_seed((config.run.seed + step * 1_000_003) % 2**63)  # a user's loss may draw random numbers
        trace_file = self.path / "profiles" / f"step-{step}-rank-{self.world.rank}.json"
        with performance.trace(trace_file) if step in config.train.profile_steps else nullcontext():
            lr = learning_rate(config.optimizer, step, config.run.steps)
            metrics = self.updater(batch.trajectories if batch else None, lr)
        seconds = time.perf_counter() - started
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
            self.checkpoints.save(manifest)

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

    def _find_checkpoint(self) -> tuple[Path | None, Manifest | None]:
        """The newest complete one, verified before anything in the run folder changes."""
        root, found = self.path / "checkpoints", None
        if self.world.is_leader:
            for leftover in checkpoint_folder.half_written(root):
                log.warning(f"passing over {leftover}, which is a half-written checkpoint")
            if complete := checkpoint_folder.complete_checkpoints(root):
                found = complete[-1], checkpoint_folder.read_manifest(complete[-1])
        folder, manifest = self.world.broadcast(found) or (None, None)
        if folder and manifest:
            if manifest.model != self.fingerprint:
                raise InputError(f"run.dir: {folder} is from another model than model.path; choose another run.dir")
            if manifest.step > self.config.run.steps:
                raise InputError(f"run.steps: {folder} is already past step {self.config.run.steps}; raise it")
            if manifest.seed != self.config.run.seed:
                log.warning(f"run.seed was {manifest.seed}, so the prompts of this epoch come in another order")
            checkpoint_folder.verify(folder, manifest, self.world.rank, self.world.size)
        self.world.barrier()
        return folder, manifest

    def _start_source(self, checked: Preflight, folder: Path, prompts_taken: int) -> Source:
        if self.config.rollout.replay or self.resumed_step == self.config.run.steps:
            return Replay(checked.replay)
        from megatron_rl.rollout.live import LiveRollouts

        task, checked.task = checked.task, None  # the rollout process keeps the only copy
        return LiveRollouts(self.world, self.config, folder, task, prompts_taken)
