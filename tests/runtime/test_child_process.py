"""A child and everything that it started end with their parent, however that ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from megatron_rl.runtime.child_process import ChildProcess
from tests.helpers.support import alive, wait_until

pytestmark = pytest.mark.timeout(60)


def polite(note):
    """A command that starts another, and leaves a note when it gets SIGTERM."""
    return ["sh", "-c", "trap 'touch \"$0\"; exit' TERM; sleep 600 & wait", str(note)]


def started_under(process, count):
    return wait_until(lambda: len(found := process.children(recursive=True)) >= count and found, 30)


@pytest.mark.parametrize("grace_seconds", [0, 1])
@pytest.mark.parametrize("stopped", [False, True], ids=["running", "suspended"])
def test_a_killed_parent_leaves_nothing_behind(grace_seconds, stopped, tmp_path):
    script = (
        "import os, sys\nfrom megatron_rl.runtime.child_process import ChildProcess\n"
        f"child = ChildProcess(sys.argv[1:], dict(os.environ), grace_seconds={grace_seconds})\nchild.process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script, *polite(tmp_path / "note")]) as parent:
        descendants = started_under(psutil.Process(parent.pid), 3)  # the guard, the command and its own child
        if stopped:
            next(process for process in descendants if process.name() == "sleep").send_signal(signal.SIGSTOP)
        parent.kill()
    wait_until(lambda: not alive(descendants), 20, "the end of every descendant")
    if not stopped:
        assert (tmp_path / "note").exists() == bool(grace_seconds)


def test_stopping_ends_what_a_dead_child_left_and_may_be_repeated(tmp_path):
    child = ChildProcess(polite(tmp_path / "note"), dict(os.environ))
    orphans = started_under(psutil.Process(child.process.pid), 1)
    child.process.kill()
    wait_until(lambda: not child.running, 20)
    assert alive(orphans)
    child.stop()
    child.stop()
    wait_until(lambda: not alive(orphans), 20)


def test_a_child_has_no_terminal_on_which_it_could_wait():
    child = ChildProcess(["sleep", "600"], dict(os.environ))
    session = os.getsid(child.process.pid)
    child.stop()
    assert session == child.process.pid


def test_a_command_that_cannot_start_leaves_no_guard():
    before = psutil.Process().children()
    with pytest.raises(FileNotFoundError):
        ChildProcess(["/no/such/program"], {})
    assert psutil.Process().children() == before
