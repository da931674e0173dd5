"""The environment variables of a server, which inherits a shell that was set up for the trainer."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_rl.config.cuda_settings import ALLOCATOR_VARIABLES, MAX_CONNECTIONS, without_expandable_segments
from megatron_rl.runtime.child_process import child_environment
from megatron_rl.runtime.network import interface_towards, own_name_is_reachable, source_address
from megatron_rl_patches import hidden_from_servers

if TYPE_CHECKING:
    from megatron_rl.servers.launch.process import ServerLaunch

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
TEACHER_KEY_VARIABLE = "MEGATRON_RL_TEACHER_KEY"
ALLOWED_PEERS = "SGLANG_ZMQ_ALLOWED_PEERS"
STORE_VARIABLE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"

type Variables = dict[str, str]


def server_environment(launch: "ServerLaunch", admin_key: str, store_file: Path | None = None) -> Variables:
    variables = child_environment() | {ADMIN_KEY_VARIABLE: admin_key, "SGLANG_HOST_IP": launch.host}
    _bypass_proxy(variables, launch.host)
    _prepend(variables, "PYTHONPATH", str(Path(hidden_from_servers.__file__).parent))
    if variables.get(MAX_CONNECTIONS) == "1":  # Megatron's setting would serialise SGLang's streams
        del variables[MAX_CONNECTIONS]
    # After a health check times out, SGLang answers /ready as if it were paused. Our own limits must decide first.
    settings = launch.config.server
    patience = math.ceil(settings.start_timeout_seconds + 3 * settings.hang_seconds)
    variables.setdefault("SGLANG_HEALTH_CHECK_TIMEOUT", str(patience))
    # A delta net's convolution state is otherwise kept in bfloat16, whatever --dtype says.
    variables.setdefault("SGLANG_MAMBA_CONV_DTYPE", launch.config.model.dtype)
    if launch.nodes > 1:
        _connect_to_its_nodes(variables, launch)
    else:
        _stay_on_this_node(variables, launch, store_file)
    if launch.on_gpu and launch.colocated:
        _ready_memory_saver(variables, launch.python.runtime_folder if launch.python else None)
    return variables


def _connect_to_its_nodes(variables: Variables, launch: "ServerLaunch") -> None:
    if not own_name_is_reachable():  # gloo would tell the other nodes to connect to loopback
        variables.setdefault("GLOO_SOCKET_IFNAME", interface_towards(launch.host))
    # SGLang unpickles whatever reaches its ZMQ ports. It admits peers by their source address, so that is pinned too.
    own_address = source_address(launch.host, next(iter(launch.peers), launch.host))
    given = variables.get(ALLOWED_PEERS, "").split(",")
    source = variables.setdefault("SGLANG_ZMQ_SOURCE_IP", own_address)
    variables[ALLOWED_PEERS] = ",".join(dict.fromkeys(filter(None, [own_address, source, *launch.peers, *given])))


def _stay_on_this_node(variables: Variables, launch: "ServerLaunch", store_file: Path | None) -> None:
    if store_file:  # torch's TCP store listens on every interface, whatever host it is given
        variables.setdefault(STORE_VARIABLE, f"file://{store_file}")
    if launch.on_gpu:  # there gloo joins only the server's own ranks
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        if not launch.has_remote_senders:
            variables.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _bypass_proxy(variables: Variables, host: str) -> None:
    """SGLang sends requests to itself while it starts, one of them with the admin key."""
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
    if exempt != "*":  # the wildcard counts only when it stands alone
        exempt = ",".join(filter(None, [exempt, host, "127.0.0.1", "localhost"]))
    variables["no_proxy"] = variables["NO_PROXY"] = exempt


def _ready_memory_saver(variables: Variables, runtime_folder: str | None) -> None:
    variables.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")  # or a release leaves the CUDA graphs' memory taken
    if runtime_folder:  # the saver is preloaded, and so needs libcudart before torch has found it
        _prepend(variables, "LD_LIBRARY_PATH", runtime_folder)
    for name in variables.keys() & ALLOCATOR_VARIABLES:  # the saver intercepts cudaMalloc, which those segments skip
        variables[name] = without_expandable_segments(variables[name])


def _prepend(variables: Variables, name: str, folder: str) -> None:
    variables[name] = os.pathsep.join(filter(None, [folder, variables.get(name)]))
