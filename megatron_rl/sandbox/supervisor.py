"""The first process of a sandbox. It runs one command at a time, holds it to its limits, and ends its processes.

Its source is given to the sandbox's own Python, which may be as old as 3.8, so it imports only the standard library.
Requests and replies are lines of JSON on its standard streams. When its input closes it exits, and the kernel then ends
every other process of the sandbox. As their process 1, it cannot be killed or stopped from inside.
"""

from __future__ import annotations

import binascii
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

POLL_SECONDS = 0.02
MIB = 2**20
OPEN_FILES = 1024
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
# Programs reserve much more than they touch, so the kernel's own limit only stops what grows faster than we look.
RESERVED_TIMES = 4
TICKS = os.sysconf("SC_CLK_TCK")
libc = ctypes.CDLL(None)


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # its process has ended, or is not ours
        return ""


def status_fields(path: str) -> list[str]:
    """Those of a `stat` file from the state on. The name before it may hold anything."""
    return read(path).rpartition(")")[2].split()


def listed(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.isdigit()]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def descendants() -> list[str]:
    if os.getpid() == 1:
        return [process for process in listed("/proc") if process != "1"]
    children: dict[str, list[str]] = {}
    for process in listed("/proc"):
        fields = status_fields(f"/proc/{process}/stat")
        if fields:
            children.setdefault(fields[1], []).append(process)
    found = [str(os.getpid())]
    for process in found:
        found += children.get(process, [])
    return found[1:]


def end_all_processes() -> None:
    while True:
        for process in [-1] if os.getpid() == 1 else map(int, descendants()):
            try:  # noqa: SIM105, since contextlib takes long to import
                os.kill(process, signal.SIGKILL)
            except ProcessLookupError:
                pass
        try:
            os.wait()
        except ChildProcessError:
            return


def seconds_of_ended_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Usage:
    """Time is what a command has computed or slept. What it waits for a core or a disk is the machine's fault."""

    def __init__(self, limits: dict[str, float]) -> None:
        self.limits = limits
        self.computed_before = seconds_of_ended_children()
        self.slept = 0.0
        self.seconds = 0.0
        self.looked_at = time.monotonic()

    def passed_limit(self) -> str | None:
        processes = descendants()
        if len(processes) > self.limits["processes"]:
            return "processes"
        computed = seconds_of_ended_children() - self.computed_before
        states = []
        memory_kib = 0
        for process in processes:
            computed += sum(map(int, status_fields(f"/proc/{process}/stat")[11:15])) / TICKS
            for thread in listed(f"/proc/{process}/task"):
                states += status_fields(f"/proc/{process}/task/{thread}/stat")[:1]
            for line in read(f"/proc/{process}/status").splitlines():
                if line.startswith(("RssAnon:", "RssShmem:", "VmSwap:")):
                    memory_kib += int(line.split()[1])
        now = time.monotonic()
        if states and not {"R", "D"} & set(states):
            self.slept += min(now - self.looked_at, 2 * POLL_SECONDS)  # this process may have been kept waiting too
        self.looked_at = now
        self.seconds = max(self.seconds, computed + self.slept)
        if len(states) > self.limits["processes"]:
            return "processes"
        if memory_kib * 1024 > self.limits["memory_mib"] * MIB:
            return "memory"
        return "time" if self.seconds > self.limits["seconds"] else None


def lower_limit(kind: int, value: float) -> None:
    hard = resource.getrlimit(kind)[1]
    value = int(value) if hard == resource.RLIM_INFINITY else min(int(value), hard)
    resource.setrlimit(kind, (value, value))


def become(
    command: list[str], scratch: str, variables: dict[str, str], streams: list[int], limits: dict[str, float]
) -> None:
    """In the child, which never returns from here."""
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.setsid()
        os.makedirs(scratch, exist_ok=True)  # an earlier command may have removed it
        os.chdir(scratch)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        lower_limit(resource.RLIMIT_CORE, 0)
        lower_limit(resource.RLIMIT_NOFILE, OPEN_FILES)
        lower_limit(resource.RLIMIT_FSIZE, limits["disk_mib"] * MIB)
        lower_limit(resource.RLIMIT_DATA, RESERVED_TIMES * max(limits["memory_mib"], 1024) * MIB)
        if limits["counts_processes_apart"]:
            lower_limit(resource.RLIMIT_NPROC, 2 * limits["processes"] + 2)
        os.execvpe(command[0], command, variables)
    except BaseException as error:
        os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


def file_in_memory(data: bytes) -> int:
    """Unlike a pipe it has a size, which some programs ask their input for."""
    descriptor = libc.memfd_create(b"stdin", 1)  # 1 closes it at exec
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return int(descriptor)


def exit_code_of(child: int) -> int | None:
    """None while it runs. Also reaps the orphans that have ended."""
    code = None
    try:
        while True:
            process, status = os.waitpid(-1, os.WNOHANG)
            if not process:
                break
            if process == child:
                code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
    except ChildProcessError:
        pass
    return code


class Outputs:
    """A command's standard output and error."""

    def __init__(self, most_bytes: float) -> None:
        pipes = [os.pipe(), os.pipe()]
        self.inlets = [inlet for _, inlet in pipes]
        self.data = {outlet: bytearray() for outlet, _ in pipes}
        self.open = list(self.data)
        self.most_bytes = int(most_bytes)

    @property
    def are_too_long(self) -> bool:
        return sum(map(len, self.data.values())) > self.most_bytes

    def read_some(self) -> None:
        """Waits for a short while at most."""
        # Both close just before their command can be reaped.
        for ready in select.select([0, *self.open], [], [], POLL_SECONDS if self.open else POLL_SECONDS / 20)[0]:
            if ready == 0:  # no request comes during a command, so the caller has gone
                sys.exit()
            chunk = os.read(ready, MIB)
            self.data[ready] += chunk
            if not chunk:
                self.open.remove(ready)

    def finish(self) -> list[str]:
        """Call when no process is left."""
        while self.open:
            self.read_some()
        for outlet in self.data:
            os.close(outlet)
        return [binascii.b2a_base64(data[: self.most_bytes]).decode() for data in self.data.values()]


def is_disk_full(limits: dict[str, float]) -> bool:
    """Only in a real sandbox is /tmp, which holds the scratch folder, a file system of its own."""
    if os.getpid() != 1:
        return False
    disks = [os.statvfs("/tmp"), os.statvfs("/dev/shm")]
    used = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
    return not disks[0].f_bavail or used >= limits["disk_mib"] * MIB


def run(
    command: list[str], stdin: str, scratch: str, variables: dict[str, str], limits: dict[str, float]
) -> dict[str, object]:
    source = file_in_memory(binascii.a2b_base64(stdin))
    outputs = Outputs(limits["output_mib"] * MIB)
    usage = Usage(limits)
    was_full = is_disk_full(limits)  # a command must be able to make room
    child = os.fork()
    if not child:
        become(command, scratch, variables, [source, *outputs.inlets], limits)
    for descriptor in (source, *outputs.inlets):
        os.close(descriptor)
    code = None
    limit = None
    while code is None and limit is None and not outputs.are_too_long:
        outputs.read_some()
        code = exit_code_of(child)
        if time.monotonic() - usage.looked_at >= POLL_SECONDS:
            limit = usage.passed_limit() or ("disk" if is_disk_full(limits) and not was_full else None)
    end_all_processes()
    stdout, stderr = outputs.finish()
    if outputs.are_too_long:
        limit = limit or "output"
    if code == -signal.SIGXFSZ or (is_disk_full(limits) and not was_full):
        limit = limit or "disk"
    seconds = seconds_of_ended_children() - usage.computed_before + usage.slept
    exit_code = -signal.SIGKILL if code is None else code
    return {"exit_code": exit_code, "stdout": stdout, "stderr": stderr, "limit": limit, "seconds": seconds}


def serve(scratch: str) -> None:
    with open("/proc/self/oom_score_adj", "w") as file:  # if the node runs out of memory, the sandbox goes first
        file.write("1000")
    libc.prctl(PR_SET_DUMPABLE, 0)  # so that no command can read this process's memory or reach its streams
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    variables = {**os.environ, "HOME": scratch}
    print(json.dumps({"is_confined": os.getpid() == 1}), flush=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        reply = run(
            request["command"], request["stdin"], scratch, {**variables, **request["variables"]}, request["limits"]
        )
        print(json.dumps(reply), flush=True)


def serve_unconfined() -> None:
    """Here no kernel cleans up afterwards."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="megatron-rl-sandbox-") as scratch:
        try:
            serve(scratch)
        finally:
            end_all_processes()


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else serve_unconfined()
