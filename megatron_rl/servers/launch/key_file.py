"""Has a server demand the job's key for generation too, without showing the key in its command line.

SGLang reads only its admin key from the environment. The key for all other routes can be in a --config file.
"""

import os
import secrets
import socket
import time
from pathlib import Path

import yaml

from megatron_rl.config.server_flags import Arguments
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.files import read_mapping
from megatron_rl.runtime.network import LOOPBACK
from megatron_rl.servers.client import ADMIN_KEY_VARIABLE, POLL_SECONDS

IN_MEMORY = Path("/dev/shm")  # it never reaches a disk, and a container that shares GPUs with the node shares it too


def needs_key(host: str) -> bool:
    """Any other name may mean another address inside a server's container than it does here."""
    return host not in (LOOPBACK, "::1", "localhost")


def scratch_file(suffix: str) -> Path:
    return IN_MEMORY / f"megatron-rl-{secrets.token_hex(12)}{suffix}"


def with_key_file(command: list[str], arguments: Arguments, file: Path, key: str) -> list[str]:
    """Writes `file`, which only this user can read. `command` ends with `arguments`, which are server.args."""
    if not key or key.startswith("-"):  # SGLang would ask for no key, or take this one for a flag
        raise InputError(f"{ADMIN_KEY_VARIABLE} must be a random secret that does not begin with a hyphen")
    start = len(command) - len(arguments)
    words = command[start:]
    settings = {}
    if "--config" in words[:-1]:  # SGLang takes only one such file
        index = words.index("--config")
        given = Path(words[index + 1])
        if not given.is_file():
            raise InputError(f"server.args: there is no --config file {given}")
        settings = read_mapping(given)
        del words[index : index + 2]
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
        yaml.safe_dump(settings | {"api-key": key}, stream, sort_keys=False)
    return [*command[:start], "--config", str(file), *words]


def remove_once_read(file: Path, host: str, port: int) -> None:
    """Which it is when the server listens. Slurm ends a job's processes all at once, and then nobody could clean up."""
    was_closed = False  # or another program holds the port
    while file.exists():
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError:
            was_closed = True
        else:
            if was_closed:
                file.unlink(missing_ok=True)
        time.sleep(POLL_SECONDS)
