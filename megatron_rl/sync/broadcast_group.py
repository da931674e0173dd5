"""The process group over which rank 0 broadcasts weights to the servers."""

import secrets
import socket
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from megatron_rl.config.schema import Config
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.network import LOOPBACK, own_address_towards
from megatron_rl.runtime.world import in_thread
from megatron_rl.servers.server_python import require_same_nccl
from megatron_rl.servers.weight_receiver import Member, SyncInterrupted

type Invite = Callable[[str, int, str, str], futures.Future[None]]  # asks the servers to join, as `join_group` does


class BroadcastGroup:
    """Rank 0 and every rank of every server, apart from the trainer's own process groups."""

    def __init__(self, config: Config, device: torch.device, members: list[Member], invite: Invite) -> None:
        self.members, self.device = members, device
        for member in members if device.type == "cuda" else ():
            require_same_nccl(member.name, member.nccl)
        # Shorter than the servers' own timeout, so that giving up here frees the healthy ones in time.
        self.seconds = config.sync.timeout_seconds / 2
        address, name = config.sync.address or _own_address(config.rollout.servers), f"weights-{secrets.token_hex(4)}"
        size, timeout = 1 + sum(member.tensor_size for member in members), timedelta(seconds=self.seconds)
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)  # TCPStore alone takes every interface
        except OSError as error:
            raise InputError(f"sync.address: cannot listen on {address} ({error}); give one of rank 0's") from None
        port, on_gpu = listener.getsockname()[1], device.type == "cuda"
        store: dist.Store = dist.TCPStore(
            address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for prefix in (name, f"{name}/", f"{device.type}/"):  # as torch stacks them on the servers' side
            store = dist.PrefixStore(prefix, store)
        self.backend: Any = None

        def create() -> None:
            kind: Any = dist.ProcessGroupNCCL if on_gpu else dist.ProcessGroupGloo
            options = kind.Options() if on_gpu else kind._Options()
            options._timeout = 4 * timeout if on_gpu else timeout  # NCCL's own timeout would end the process
            if not on_gpu:
                options._devices = [kind.create_device(hostname=address)]
            self.backend = kind(store, 0, size, options)

        self._alongside(create, invite(address, port, name, "nccl" if on_gpu else "gloo"))

    def broadcast(self, flat: torch.Tensor, receivers: futures.Future[Any]) -> None:
        try:
            self._alongside(lambda: self.backend.broadcast(flat.view(torch.uint8), 0).wait(), receivers)
        except SyncInterrupted:
            self.close()  # frees the servers that still wait in it, and on CUDA this rank's own stream
            raise

    def close(self) -> None:
        if self.backend is not None:
            self.backend.abort()
        self.backend = None

    def _alongside(self, own_part: Callable[[], Any], receivers: futures.Future[Any]) -> None:
        """Waits for both sides of a collective, or only until either fails."""

        def run() -> None:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            own_part()

        done, waiting = futures.wait([in_thread(run), receivers], self.seconds, futures.FIRST_EXCEPTION)
        for future in done:
            if error := future.exception():
                raise SyncInterrupted(str(error))
        if waiting:
            raise SyncInterrupted("a server stalled for half of sync.timeout_seconds; can it reach sync.address?")


def _own_address(servers: list[str]) -> str:
    if not servers:
        return LOOPBACK
    return own_address_towards(urlsplit(servers[0]).hostname or LOOPBACK)
