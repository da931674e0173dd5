"""Puts a training job together from its parts, and takes it apart again."""

import contextlib
from pathlib import Path

from megatron_rl.algorithms.loss_config import takes_reference
from megatron_rl.checkpoints.export import export_adapter, export_model
from megatron_rl.checkpoints.origin import Origin
from megatron_rl.checkpoints.resume import find_checkpoint, input_digests, weight_digests
from megatron_rl.checkpoints.saver import Saver
from megatron_rl.data.batch import Batch, Evaluation, UsedPrompts
from megatron_rl.feeds.feed import Feed, FeedSetup, feed_class
from megatron_rl.job.preflight import Preflight
from megatron_rl.job.step import TrainingStep
from megatron_rl.models.families import read_architecture
from megatron_rl.models.hf.hub import download_model
from megatron_rl.models.hf.overrides import folder_with_overrides
from megatron_rl.models.hf.reader import WeightFiles
from megatron_rl.models.hf.writer import EXPORT_BYTES
from megatron_rl.policy.startup import start_trainer
from megatron_rl.runtime import log, watchdog
from megatron_rl.runtime.errors import RolloutFailed
from megatron_rl.runtime.world import World
from megatron_rl.tracking import performance
from megatron_rl.tracking.progress import Progress
from megatron_rl.tracking.run_folder import RunFolder
from megatron_rl.tracking.stop_requests import StopRequests
from megatron_rl.tracking.tracker import Tracker


class Job:
    def __init__(self, checked: Preflight, world: World) -> None:
        config = self.config = world.broadcast(checked.config)  # only rank 0 has counted the steps in run.epochs
        self.world = world
        self.path = Path(config.run.dir)
        if not config.needs_servers:  # where there are servers, their plan decides
            world.keep_nccl_on_loopback()
        self.stop_requests = StopRequests(world, self.path)
        world.on_leader(lambda: download_model(config.model.path))
        folder = download_model(config.model.path)  # cached by now, unless this node has a disk of its own
        folder = folder_with_overrides(folder, config.model.overrides, self.path)
        files = WeightFiles(folder, read_architecture(folder))
        digests = weight_digests(config.run, world, files) | input_digests(config, files.model, checked.task)
        fingerprint = world.broadcast(files.fingerprint() if world.is_leader else None)
        origin = Origin(config, fingerprint, digests, checked.replay)

        template_date = checked.task.template_date if checked.task else None
        run_folder = RunFolder(config, fingerprint, template_date) if world.is_leader else None
        checkpoint, manifest = find_checkpoint(world, origin) or (None, None)
        self.resumed_step = manifest.step if manifest else 0
        facts = {"device": performance.device_name(world.device), "ranks": world.size}
        self.tracker = Tracker(run_folder, self.resumed_step, facts) if run_folder else None
        world.barrier()
        (self.path / "logs").mkdir(parents=True, exist_ok=True)

        used = manifest.used_prompts if manifest else UsedPrompts()
        self.feed = self._start_feed(FeedSetup(world, config, folder, checked.task, checked.replay, used))
        checked.task = None  # the feed's process keeps the only copy
        sections = (config.model, config.parallel, config.train, config.optimizer)
        is_own_reference = takes_reference(config.algorithm) and not config.algorithm.reference
        read_weights = not checkpoint or is_own_reference or bool(config.model.lora)
        self.trainer = start_trainer(
            world, folder, *sections, config.rollout.temperature, read_weights, config.run.seed
        )
        # Only now: importing Megatron on a cold file system can outlast a short timeout.
        watchdog.watch_progress(self.path / "logs" / f"rank-{world.rank}.log", config.run.timeout_seconds)
        log.info(f"back end: {world.device.type}, {self.trainer.model.description}")
        self.train = TrainingStep(self.trainer, config)
        from megatron_rl.checkpoints.checkpoint import Checkpoints  # imports Megatron, which the trainer has readied

        self.checkpoints = Checkpoints(self.trainer, self.path / "checkpoints", config.checkpoint, self.train.critic)
        if checkpoint and manifest:
            self.checkpoints.load(checkpoint, manifest)
            log.info(f"resumed from {checkpoint}")
        self.feed.connect(self.trainer, self._save_if_signalled)
        self.saver = Saver(self.checkpoints, origin, self._prepare_to_save)
        if self.tracker and manifest:
            self.saver.best.take_up(self.tracker.history, self.resumed_step)
            origin.record_new_scoring(manifest)
        if self._has_nothing_left():
            can_be_scored = config.needs_servers and config.data.eval
            advice = "; `megatron-rl eval` scores its weights on data.eval" if can_be_scored else ""
            log.info(f"this run has all its steps already, so nothing is trained or evaluated{advice}")
        self.progress = Progress(self.trainer, max(self.resumed_step, config.critic.warmup_steps), config.run.steps)

    def lacks_its_evaluation(self) -> bool:
        """Whether the step that this launch starts from is due an evaluation which no launch has completed."""
        history = self.tracker.history if self.tracker else []
        logged = [name for row in history if row["step"] == self.resumed_step for name in row]
        is_due = self.config.evaluates_after(self.resumed_step)
        return self.world.broadcast(is_due and not any(name.startswith("eval/") for name in logged))

    def log_update(self, step: int, metrics: dict[str, float], batch: Batch | None) -> None:
        """From here on the step can be saved."""
        self.checkpoints.raise_failure()
        if self.tracker:
            self.tracker.log_update(step, metrics, batch)
        self.saver.step_is_logged(step, batch.used_prompts if batch else UsedPrompts())

    def log_the_rest(self, step: int, metrics: dict[str, float], evaluation: Evaluation | None) -> None:
        if self.tracker:
            self.tracker.log_the_rest(step, metrics, evaluation)

    def keep_if_best(self, step: int) -> None:
        self.saver.keep_if_best(step, self.tracker.history if self.tracker else [])

    def stop_reason(self) -> str | None:
        return self.stop_requests.reason(self.tracker.stop_reason if self.tracker else None)

    def save_before_failing(self, error: RolloutFailed) -> None:
        if self.tracker:
            with contextlib.suppress(OSError):  # a full disk must not hide the cause
                self.tracker.log_failures(error.failures)
        if unsaved := self.saver.unsaved:
            log.info(f"sampling cannot go on; saving step {unsaved.step} first, so that a new launch resumes there")
        self.saver.save()
        self.checkpoints.wait()

    def note_failure(self) -> None:
        if self.tracker:
            with contextlib.suppress(OSError):
                self.tracker.folder.set_status("failed")

    def export(self) -> None:
        self.feed.free_devices()
        if self.trainer.model.adapters:
            export_adapter(self.trainer.model, self.path / "adapter")
        bucket_mib = self.config.sync.bucket_mib
        export_model(self.trainer.model, self.path / "hf", bucket_mib * 2**20 if bucket_mib else EXPORT_BYTES)

    def close(self, status: str) -> None:
        self.checkpoints.close()
        self.feed.close()
        self.stop_requests.clear()
        if self.tracker:
            self.tracker.close(status)
        self.trainer.groups.close()
        watchdog.stop_watching_progress()

    def _has_nothing_left(self) -> bool:
        return self.resumed_step == self.config.run.steps and not self.lacks_its_evaluation()

    def _save_if_signalled(self) -> None:
        """The kill that follows SIGTERM would seldom wait for the rollouts, so the last whole step is saved at once."""
        if self.saver.unsaved and self.world.any(self.stop_requests.signalled):
            log.info(f"SIGTERM arrived; saving step {self.saver.unsaved.step} now")
            self.saver.save()

    def _prepare_to_save(self) -> None:
        self.world.on_leader(lambda: self.tracker.write_out() if self.tracker else None)
        self.feed.free_devices()

    def _start_feed(self, setup: FeedSetup) -> Feed:
        if self._has_nothing_left():
            return Feed(setup)  # which starts nothing
        feed = feed_class(self.config.kind)(setup)
        if self.config.needs_servers and not self.config.kind.samples:
            from megatron_rl.feeds.live import EvaluatedByServers

            return EvaluatedByServers(feed, setup)
        return feed
