"""Puts together a job's live sampling: the servers, the rollouts from them, and what keeps them in step."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config.schema import Config
from megatron_rl.data.batch import Batch, Evaluation, UsedPrompts
from megatron_rl.feeds.feed import Source
from megatron_rl.feeds.live import LiveRollouts
from megatron_rl.feeds.offline_sampling import NoServers
from megatron_rl.feeds.rollout_process import RolloutProcess
from megatron_rl.policy.residency import Residency
from megatron_rl.prompts.task import Task
from megatron_rl.runtime.leaders_worker import LeadersWorker
from megatron_rl.runtime.world import World
from megatron_rl.servers.launch.job_servers import prepare_servers
from megatron_rl.servers.launch.served_model import serves_adapter
from megatron_rl.servers.weight_receiver import WeightReceiver
from megatron_rl.sync.broadcast import Broadcast
from megatron_rl.sync.folders import AdapterFolder, Folder
from megatron_rl.sync.gap_check import GapCheck
from megatron_rl.sync.gpu_turns import GpuTurns, allocate_shareably
from megatron_rl.sync.shared_memory import SharedMemory
from megatron_rl.sync.transports import Transport
from megatron_rl.sync.weight_sync import WeightSync

if TYPE_CHECKING:
    from megatron_rl.policy.model import Model
    from megatron_rl.policy.trainer import Trainer


def start_servers(
    world: World, config: Config, folder: Path, task: Task | None, used: UsedPrompts, starts_teacher: bool = True
) -> RolloutProcess:
    """Call before the trainer is built, which then loads while the servers do. Only rank 0 has the task."""
    plan = prepare_servers(world, config, folder, starts_teacher)
    if plan.colocated and world.device.type == "cuda":
        allocate_shareably()
    process = RolloutProcess(world, config, folder, plan, task, used)
    if plan.colocated:  # servers size their cache from the memory that is free, so they go first
        process.wait_until_started()
        process.receiver.ask(WeightReceiver.release_memory)
    return process


def choose_transport(
    model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver], colocated: bool, admin_key: str = ""
) -> Transport:
    if _sends_only_adapters(model, config, receiver):
        return AdapterFolder(model, config, receiver)
    if model.adapters:
        model.adapters.round_as_merged()
    if config.sync.method == "folder":
        return Folder(model, config, receiver)
    return SharedMemory(model, config, receiver, admin_key) if colocated else Broadcast(model, config, receiver)


def _sends_only_adapters(model: "Model", config: Config, receiver: LeadersWorker[WeightReceiver]) -> bool:
    if not (settings := config.model.lora) or not model.adapters or settings.sync == "merged":
        return False
    served_rank = model.world.broadcast(receiver.ask(WeightReceiver.least_adapter_rank))
    return serves_adapter(model.adapters.lora, config, served_rank)


class LiveSampling:
    def __init__(
        self, process: RolloutProcess, trainer: "Trainer", while_waiting: Callable[[], None] = lambda: None
    ) -> None:
        process.wait_until_started()
        plan = process.plan
        transport = choose_transport(trainer.model, process.config, process.receiver, plan.colocated, plan.admin_key)
        self.gpu_turns = GpuTurns(Residency(trainer), process.receiver, plan.colocated)
        self.weights = WeightSync(transport, self.gpu_turns)
        self.source = LiveRollouts(process, self.weights.sync_again, while_waiting)
        self.gap = GapCheck(trainer, process.config)

    def fresh_gap(self) -> float:
        """The worst server's logprob gap on a few tokens sampled now."""
        samples = self.source.probe()
        self.gpu_turns.give_to_trainer()
        return max(self.gap.gaps(samples).values(), default=math.inf)

    def close(self) -> None:
        self.weights.close()  # first, since servers on a sender's node cannot leave an NCCL group while it stays
        self.source.close()


class ReplayWithEvaluation(Source):
    """A replay with `data.eval`. Its servers get weights only when they are about to evaluate."""

    def __init__(self, replay: Source, live: LiveSampling) -> None:
        self.replay = replay
        self.live = live
        self.version = 0
        self.source = self
        self.weights = self
        self.gpu_turns = live.gpu_turns
        self.gap = NoServers()

    def sync(self, version: int) -> None:
        self.version = version

    def collect(self, step: int) -> Batch | None:
        return self.replay.collect(step)

    def evaluate(self) -> Evaluation | None:
        self.live.weights.sync(self.version)
        evaluation = self.live.source.evaluate()
        self.live.gap.check_update(self.version, {"rollout/logprob_gap": self.live.fresh_gap()})
        return evaluation

    def close(self) -> None:
        self.live.close()
