"""The ranks of a job, and the gloo control group on which they exchange plans and wait."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_rl.runtime import network, watchdog
from megatron_rl.runtime.errors import InputError, RunError
from megatron_rl.runtime.threads import in_thread

LONGEST_STARTUP = timedelta(hours=2)


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Megatron uses any GPU that it can see
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not gpus and name == "auto":
        return torch.device("cpu")
    if gpus and not torch.cuda.is_available():
        raise InputError(
            f"run.device: this node has GPUs, but CUDA {torch.version.cuda} cannot start on them; "
            "CUDA 13 needs NVIDIA's driver 580 or later, which nvidia-smi shows"
        )
    if local_ranks > gpus:
        raise InputError(
            f"run.device: {local_ranks} ranks on this node need a GPU each, but it has {gpus}; "
            "lower --nproc-per-node or set run.device=cpu"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    control: dist.ProcessGroup | None  # None for a process that is alone
    timeout: timedelta
    store: dist.Store | None  # None when the caller set up torch.distributed

    @classmethod
    def join(cls, device_name: str, timeout_seconds: float = 1800) -> "World":
        device = choose_device(device_name)
        timeout = timedelta(seconds=timeout_seconds)
        store = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if not dist.is_initialized():
            store, rank, size = _rendezvous()
            if os.environ.get("LOCAL_WORLD_SIZE") != str(size) and size > 1:
                choose_gloo_interface(store, rank, size)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        control: Any = dist.new_group(backend="gloo", timeout=timeout)
        return cls(dist.get_rank(), dist.get_world_size(), device, control, timeout, store)

    @classmethod
    def alone(cls) -> "World":
        """For a command that has no ranks. It opens no socket."""
        return cls(0, 1, torch.device("cpu"), None, LONGEST_STARTUP, None)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def new_control_group(self, ranks: list[int] | None = None) -> Any:
        """Every rank calls this, even one that is not among `ranks`."""
        return dist.new_group(ranks, backend="gloo", timeout=self.timeout)

    def broadcast(self, value: Any) -> Any:
        box = [value]
        if self.control:
            dist.broadcast_object_list(box, 0, self.control)
        return box[0]

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.control:
            dist.all_gather_object(values, value, self.control)
        return values

    def reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        tensor = tensor.to("cpu", copy=True)
        if self.control:
            dist.all_reduce(tensor, op, self.control)
        watchdog.progress()
        return tensor

    def maximum(self, value: float) -> float:
        return self.reduce(torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX).item()

    def any(self, flag: bool) -> bool:
        return self.maximum(flag) > 0

    def barrier(self) -> None:
        self.any(False)

    def nodes(self) -> list[range]:
        """The ranks of each node."""
        firsts = sorted(set(self.all_gather(self.rank - int(os.environ.get("LOCAL_RANK", 0)))))
        return [range(first, end) for first, end in itertools.pairwise([*firsts, self.size])]

    def node_address(self) -> str:
        """Where the other nodes reach this one. Every rank calls this."""
        if len(self.nodes()) == 1:
            return network.LOOPBACK
        # On rank 0's node its own name may mean loopback, so the last rank looks it up.
        master = self.all_gather(network.resolve(os.environ["MASTER_ADDR"]) if self.rank == self.size - 1 else "")[-1]
        return network.own_address_towards(master)

    def keep_nccl_on_loopback(self) -> None:
        """For a job whose NCCL groups hold no process of another node. Call it before the first collective on a GPU."""
        if self.device.type == "cuda" and len(self.nodes()) == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def first_failure(
        self, work: list[futures.Future[Any]], seconds: float, watched: Sequence[futures.Future[Any]] = ()
    ) -> BaseException | None:
        """Waits until every rank's work is done, or any has failed or taken too long. All get the same answer.

        What is `watched` need not end, but its failure counts too.
        """
        deadline = time.monotonic() + seconds
        while True:
            done, waiting = futures.wait(work, 1, futures.FIRST_EXCEPTION)
            ended = [future for future in watched if future.done()] + [future for future in work if future in done]
            errors = [future.exception() for future in ended]
            failure: Exception | None = next((RunError(str(error)) for error in errors if error), None)
            if not failure and waiting and time.monotonic() > deadline:
                failure = TimeoutError()
            failed, busy = self.reduce(torch.tensor([failure is not None, len(waiting)])).tolist()
            if failed:
                return next(filter(None, self.all_gather(failure)))
            if not busy:
                return None

    def on_leader(self, function: Callable[[], Any], shared_errors: tuple[type[Exception], ...] = ()) -> Any:
        """Runs `function` on rank 0 for as long as it takes. Other ranks wait, and get None.

        All ranks meet every second meanwhile, so no timeout runs out and a dead rank is still noticed.
        """
        future = in_thread(function) if self.is_leader else None
        while True:
            is_done = bool(future and futures.wait([future], timeout=1).done)
            error = future.exception() if future and is_done else None
            if error and not isinstance(error, shared_errors):
                raise error  # before any other rank goes on
            has_ended, has_failed = self.reduce(torch.tensor([is_done, error is not None], dtype=torch.int64)).tolist()
            if has_failed:
                raise self.broadcast(error)
            if has_ended:
                return future.result() if future else None

    def ask_leader(self, function: Callable[[], Any]) -> Any:
        """As `on_leader`, but a RunError is raised on every rank, so that all can handle it together."""
        return self.on_leader(function, shared_errors=(RunError,))


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Gloo listens at whatever the node's name resolves to. Where that is loopback, this names a real interface."""
    if rank == size - 1:  # not on rank 0's node, to which its own name may mean loopback
        store.set("master-address", network.resolve(os.environ["MASTER_ADDR"]))
    if "GLOO_SOCKET_IFNAME" not in os.environ and not network.own_name_is_reachable():
        os.environ["GLOO_SOCKET_IFNAME"] = network.interface_towards(store.get("master-address").decode())


def _rendezvous() -> tuple[dist.Store, int, int]:
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=LONGEST_STARTUP))
    # torchrun may keep one store across restarts, with the dead attempt's addresses in it.
    attempt = (store.add("megatron-rl/arrivals", 1) - 1) // size
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):  # exact, but nodes need not agree on it
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", attempt))
    store = dist.PrefixStore(f"megatron-rl/{attempt}", store)
    if store.add("arrivals", 1) == size:
        store.set("all-arrived", "")
    store.wait(["all-arrived"], LONGEST_STARTUP)  # rank 0 checks the data first, which can take minutes
    return store, rank, size
