"""Which of a node's GPUs the servers and a teacher get. A launch, `serve`, `check` and `plan` all ask here.

On CPU, `gpus` is 0 and only the lengths of the devices matter.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from megatron_rl.config.schema import Config
from megatron_rl.config.server_flags import MEETING_FLAGS, flag_value
from megatron_rl.runtime.errors import SettingError, counted
from megatron_rl.runtime.rounding import divide_up

COLOCATED_MEMORY_FRACTION = 0.6  # of a card, for a colocated server's weights and cache
TEACHER_KEY = "algorithm.distillation.teacher"


class ServerPlacement(NamedTuple):
    """Every node that has servers has the same."""

    colocated: bool
    devices: list[range]  # of each server, or of this node's part of it
    nodes: int = 1  # that one server spans
    copies: int = 1  # of those servers in the whole job

    @property
    def tensor_sizes(self) -> list[int]:
        return [len(devices) * self.nodes for devices in self.devices] * self.copies


def place_servers(config: Config, gpus: int, trainer_gpus: int = 0, nodes: int | None = None) -> ServerPlacement:
    """Without `trainer_gpus` the nodes run only servers. If their number is given, it must make whole servers."""
    colocate = config.rollout.colocate
    if trainer_gpus:
        gpus = gpus_beside_the_teacher(config, gpus, trainer_gpus)
    elif config.run.device == "cpu":  # where no trainer has chosen a device
        gpus = 0
    if colocate is None or not trainer_gpus:
        colocate = 0 < gpus <= trainer_gpus
    free = trainer_gpus if colocate else gpus - trainer_gpus
    if gpus and not free:
        mend = "add server nodes, use fewer ranks, or set rollout.colocate"
        raise SettingError("rollout.colocate", f"the trainer leaves no GPU for the servers; {mend}")
    sizes, span = _sizes_on_a_node(config, free if gpus else 0)
    if gpus and sum(sizes) > free:
        why = f"server.count and server.tensor ask for {sum(sizes)} GPUs, but the node has {free} for servers"
        mend = "lower them, change rollout.colocate, or attach to other nodes with rollout.servers"
        raise SettingError("server.tensor", f"{why}; {mend}")
    nodes = nodes or span
    if nodes % span:
        why = f"a server of this server.tensor spans {span} nodes, and servers have {counted(nodes, 'node')}"
        raise SettingError("server.tensor", f"{why}; give them a multiple of {span}, or lower server.tensor")
    bounds = pairwise(accumulate(sizes, initial=0 if colocate else trainer_gpus))
    return ServerPlacement(colocate, [range(first, end) for first, end in bounds], span, nodes // span)


def _sizes_on_a_node(config: Config, gpus: int) -> tuple[list[int], int]:
    """The GPUs that each server takes on one node, and the nodes that it spans."""
    server = config.server
    if isinstance(server.tensor, list):
        return server.tensor, 1
    span = server.nodes or (divide_up(server.tensor, gpus) if gpus else 1)
    if server.tensor % span:
        why = f"server.tensor ({server.tensor}) must divide evenly over the {span} nodes of a server"
        raise SettingError("server.tensor", f"{why}; change it, or set server.nodes")
    given = [flag for flag in MEETING_FLAGS if flag_value(server.args, flag) is not None]
    if span > 1 and given:
        why = f"with this server.tensor the job sets {given[0]} itself"
        raise SettingError("server.tensor", f"{why}; remove it from server.args")
    size = server.tensor // span
    return [size] * (server.count or max(gpus // size, 1)), span


def teacher_devices(size: int, gpus: int, trainer_gpus: int) -> range:
    """For a teacher of `size` GPUs that the job serves."""
    if gpus and trainer_gpus + size > gpus:
        why = f"needs {counted(size, 'GPU')} beside the {trainer_gpus} ranks of a node, which has {gpus}"
        mend = "use fewer ranks, or serve the teacher elsewhere and give its URL"
        raise SettingError(TEACHER_KEY, f"{why}; {mend}", key_is_subject=True)
    return range(gpus - size, gpus) if gpus else range(size)


def gpus_beside_the_teacher(config: Config, gpus: int, trainer_gpus: int) -> int:
    teacher = config.algorithm.distillation
    return teacher_devices(teacher.tensor, gpus, trainer_gpus).start if teacher.model else gpus
