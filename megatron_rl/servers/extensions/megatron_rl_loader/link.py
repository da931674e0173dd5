"""A server rank's connection to a trainer: its store, and the process group over which shards arrive."""

import contextlib
import json
import os
import threading
import time
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Keys in the store.
DONE = "done"  # counts the commands that ranks have carried out
FAILURE = "failure"
CLOSED = "closed"
POLL_SECONDS = 0.5
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


def encoded(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def decoded(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


class Link:
    def __init__(self, address: str, port: int, seconds: float, device: torch.device) -> None:
        self.timeout = timedelta(seconds=seconds)
        self.device = device
        self.store: Any = dist.TCPStore(address, port, timeout=self.timeout)
        self.group: Any = None
        self.manifest: dict[str, Any] = {}
        self.unfinished: dict[str, torch.Tensor] = {}  # tensors of which a later round brings more
        self.kept_buffers: list[torch.Tensor] = []
        self.derived: list[tuple[str, str]] = []  # modules and their attributes
        self.is_closed = False
        watched = dist.TCPStore(address, port, timeout=self.timeout)
        threading.Thread(target=self._close_with_the_trainer, args=[watched], daemon=True).start()

    def get(self, key: str) -> Any:
        return decoded(self.store.get(key))

    def put(self, key: str, value: Any) -> None:
        self.store.set(key, encoded(value))

    def join(self, name: str, rank: int, size: int) -> None:
        self.group = join_group(self.store, name, rank, size, self.device, self.timeout)

    def close(self) -> None:
        """In a thread, since NCCL returns only once the other ranks on this node have left too."""
        self.is_closed = True
        self.unfinished = {}
        self.kept_buffers = []
        group = self.group
        self.group = None
        if group is not None:
            threading.Thread(target=group.abort, daemon=True).start()

    def _close_with_the_trainer(self, store: dist.Store) -> None:
        """This frees a rank that waits for shards which will never come. The end of the job ends the wait too."""
        with contextlib.suppress(RuntimeError):
            while not self.is_closed and not store.check([CLOSED]):
                time.sleep(POLL_SECONDS)
        self.close()


def join_group(
    store: dist.Store,
    name: str,
    rank: int,
    size: int,
    device: torch.device,
    timeout: timedelta,
    address: str | None = None,
) -> Any:
    """Apart from the process's own groups. Gloo listens at `address`, or by default where those do."""
    for prefix in (name, f"{name}/", f"{device.type}/"):  # as torch stacks them for a group that SGLang makes
        store = dist.PrefixStore(prefix, store)
    kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    if device.type == "cuda":
        options = kind.Options()
        options._timeout = timeout
        with _errors_raised_in_the_caller():
            return kind(store, rank, size, options)
    if not address:
        return kind(store, rank, size, timeout)
    options = kind._Options()
    options._timeout = timeout
    options._devices = [kind.create_device(hostname=address)]
    return kind(store, rank, size, options)


@contextlib.contextmanager
def _errors_raised_in_the_caller() -> Iterator[None]:
    """An NCCL group that is made meanwhile has no watchdog thread, which would end the process on a network error."""
    earlier = os.environ.get(BLOCKING_WAIT)
    os.environ[BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[BLOCKING_WAIT]
        else:
            os.environ[BLOCKING_WAIT] = earlier
