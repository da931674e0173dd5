"""Keeps two jobs, or a job and `megatron-rl eval`, from replacing each other's weights on the same servers.

SGLang stores one name for us, that of its weights' version. So every name that a launch gives tells where it holds a
lock, which the system frees however the launch ends.
"""

import asyncio
import contextlib
import re
import secrets
import socket
from pathlib import Path
from typing import IO

from megatron_rl.runtime.errors import RunError
from megatron_rl.runtime.files import is_locked, lock
from megatron_rl.servers.client import Client, ServerRefused

FREE = "free"  # the version's name on a server that its last user has left


class Claim:
    def __init__(self, folder: Path | None) -> None:
        """Servers that the launch starts itself need no folder, since nobody else has their key."""
        self.label = secrets.token_hex(4)  # tells this launch's weight versions from any other's
        self.lock: IO[str] | None = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self.lock = lock(folder.resolve() / f"claim-{self.label}")
            self.label = f"{socket.gethostname()}:{self.lock.name}"

    async def take(self, client: Client) -> bool:
        """Call before anything else is sent to the server. Returns whether its last user was killed."""
        label = ""
        with contextlib.suppress(ServerRefused):  # a proxy may pass on only some routes
            info = await client.get_json("model_info", 10)
            label = str(info.get("weight_version")).rpartition("-")[0]
            if refusal := self._refusal(label):
                raise RunError(f"rollout.servers: {client.name} {refusal}")
            await _name_weights(client, f"{self.label}-none")
        return "/claim-" in label and label != self.label

    def _refusal(self, label: str) -> str | None:
        """Why a server whose weights have this label must be left alone."""
        host, _, path = label.partition(":")
        file = Path(path)
        if label == self.label or not file.name.startswith("claim-"):
            return None
        user = f"the job or evaluation in {file.parent.parent} on {host}"
        if is_locked(file):
            return f"is in use by {user}; wait until that has ended, or use other servers"
        if host != socket.gethostname() and not file.parent.exists():
            return f"was last used by {user}, which cannot be seen from here; if that has ended, restart the server"
        return None

    async def give_up(self, clients: list[Client]) -> None:
        if self.lock:
            await asyncio.gather(*(_name_weights(client, FREE) for client in clients), return_exceptions=True)
            Path(self.lock.name).unlink(missing_ok=True)
            self.lock.close()


async def _name_weights(client: Client, name: str) -> None:
    await client.request("update_weight_version", {"new_version": name, "abort_all_requests": False}, 10)


async def unload_left_adapters(client: Client) -> None:
    """Those that a killed job has loaded would stay in the server's memory for good."""
    with contextlib.suppress(RunError):
        for model in (await client.get_json("v1/models", 10)).get("data", []):
            if re.fullmatch(r"step-\d+-[0-9a-f]{12}", model["id"]):
                await client.request("unload_lora_adapter", {"lora_name": model["id"]}, 10)
