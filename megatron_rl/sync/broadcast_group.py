"""The process groups over which trainer ranks broadcast weights to the servers, apart from the trainer's own."""

import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_rl.runtime import network
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.threads import in_thread

BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class Meeting(NamedTuple):
    """Where senders and servers find each other."""

    address: str
    port: int
    label: str
    size: int  # of each group: its sender, and every rank of every server

    def group_name(self, sender: int) -> str:
        return f"weights-{self.label}-{sender}"


def open_meeting(address: str, size: int, seconds: float) -> tuple[Meeting, dist.Store]:
    """The store must be kept for as long as the groups are."""
    try:
        listener = network.listen(address)  # TCPStore alone takes every interface
    except OSError as error:
        raise InputError(f"sync.address: cannot listen on {address} ({error}); give one of rank 0's") from None
    port = listener.getsockname()[1]
    timeout = timedelta(seconds=seconds)
    store = dist.TCPStore(
        address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return Meeting(address, port, secrets.token_hex(4), size), store


class BroadcastGroup:
    """One sender's. Its work runs in threads, one piece after the other, and stops at the first failure."""

    def __init__(self, meeting: Meeting, sender: int, device: torch.device, seconds: float, senders: int = 1) -> None:
        self.device = device
        self.senders = senders
        self.backend: Any = None
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.latest = in_thread(lambda: self._join(meeting, meeting.group_name(sender), timedelta(seconds=seconds)))
        self.launched = self.latest  # settled once the latest broadcast is in the device's queue

    def send(self, flat: torch.Tensor) -> Future[None]:
        """`flat` must stay as it is until the result is there."""
        earlier = self.latest
        launched = Future[None]()
        filled = torch.cuda.current_stream().record_event() if self.stream else None

        def run() -> None:
            try:
                earlier.result()
                if not (self.stream and filled):
                    return self._broadcast(flat, launched)
                # On the default stream, the next bucket's copies would wait for this broadcast to end.
                torch.cuda.set_device(self.device)
                with torch.cuda.stream(self.stream):
                    self.stream.wait_event(filled)
                    self._broadcast(flat, launched)
                self.stream.synchronize()
            finally:
                if not launched.done():  # the failure is the result's
                    launched.set_result(None)

        self.launched = launched
        self.latest = in_thread(run)
        return self.latest

    def close(self) -> Future[None]:
        """Frees this rank's stream. Gloo frees the servers that wait in a broadcast too, but NCCL does not.

        It runs in a thread, since NCCL returns only once the servers on this node have left the group or ended.
        """
        return in_thread(self._abort)

    def _abort(self) -> None:
        if self.backend is not None:
            self.backend.abort()
        self.backend = None

    def _broadcast(self, flat: torch.Tensor, launched: Future[None]) -> None:
        backend = self.backend  # or `close` would drop the last reference, and so wait for this broadcast
        try:
            work = backend.broadcast(flat.view(torch.uint8), 0)
            launched.set_result(None)
            work.wait()
        finally:
            backend = work = None  # a traceback would keep the connections open

    def _join(self, meeting: Meeting, name: str, timeout: timedelta) -> None:
        store: dist.Store = dist.TCPStore(meeting.address, meeting.port, timeout=timeout)
        for prefix in (name, f"{name}/", f"{self.device.type}/"):  # as torch stacks them on the servers' side
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupNCCL if self.stream else dist.ProcessGroupGloo
        if self.stream:
            torch.cuda.set_device(self.device)
            options = kind.Options()
            options._timeout = 4 * self.senders * timeout  # the sync's own limits decide first
            with _errors_raised_in_the_caller():
                self.backend = kind(store, 0, meeting.size, options)
        else:
            options = kind._Options()
            options._timeout = timeout
            options._devices = [kind.create_device(hostname=network.own_address_towards(meeting.address))]
            self.backend = kind(store, 0, meeting.size, options)


@contextmanager
def _errors_raised_in_the_caller() -> Iterator[None]:
    """An NCCL group that is made meanwhile has no watchdog thread, which would end the trainer on a network error."""
    earlier = os.environ.get(BLOCKING_WAIT)
    os.environ[BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[BLOCKING_WAIT]
        else:
            os.environ[BLOCKING_WAIT] = earlier
