"""What a sandbox hides, where it stops a command, and that nothing outlives it."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from megatron_rl import InputError, Sandbox, SandboxError
from megatron_rl.job.preflight import preflight
from megatron_rl.sandbox import backends
from tests.helpers.sandboxes import marked_sleep, sleeping
from tests.helpers.stand_ins import answered, task
from tests.helpers.support import ROOT, needs_a_sandbox, wait_until, write_lines

CONFINED = [
    pytest.param("bubblewrap", marks=needs_a_sandbox),
    pytest.param("apptainer", marks=pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer")),
]
ALL = [*CONFINED, "unconfined"]


def python(sandbox, program, **options):
    return sandbox.run([sandbox.python, "-c", program], **options)


@pytest.mark.parametrize("backend", ALL)
def test_files_stay_between_commands_and_no_other_sandbox_has_them(backend):
    with Sandbox(backend=backend) as sandbox, Sandbox(backend=backend) as other:
        sandbox.write("a folder/-it's; here", b"\xff\x00")
        done = sandbox.run('cat; echo "$WORD" >&2; ls; exit 3', "given\n", env={"WORD": "é"})
        assert (done.exit_code, done.stdout, done.stderr, done.ok) == (3, "given\na folder\n", "é\n", False)
        assert sandbox.read("a folder/-it's; here") == b"\xff\x00"
        with pytest.raises(OSError, match="cannot read a folder"):
            other.read("a folder")
        assert sandbox.run(["no-such-program"]).exit_code == 127
    with pytest.raises(SandboxError, match="closed"):
        sandbox.run("true")


@pytest.mark.parametrize("backend", CONFINED)
def test_it_has_none_of_the_jobs_variables_files_or_network(backend, tmp_path, monkeypatch):
    secret = secrets.token_hex(8)
    monkeypatch.setenv("A_SECRET", secret)
    (tmp_path / "hidden").write_text(secret)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        connects = f"import socket; socket.create_connection({ours.getsockname()}, 5)"
        with Sandbox(backend=backend) as sandbox:
            assert secret not in sandbox.run("env; cat /proc/*/environ /proc/*/cmdline").stdout
            for path in (tmp_path / "hidden", ROOT / "pyproject.toml"):
                assert not sandbox.run(["cat", str(path)]).ok
            assert not python(sandbox, connects).ok
            assert not sandbox.run(["touch", f"{sys.prefix}/lib/{secret}"]).ok
            assert sandbox.run(f"touch /tmp/{secret}").ok and not os.path.exists(f"/tmp/{secret}")
        shown = Path.home() / ".cache/megatron-rl" / secret  # Apptainer can show nothing below /tmp
        shown.mkdir(parents=True)
        with Sandbox(backend=backend, network=True, read_only=[str(shown)]) as opened:
            can = [python(opened, connects).ok, opened.run(f"ls {shown}").ok, opened.run(f"touch {shown}/new").ok]
        shutil.rmtree(shown)
        assert can == [True, True, False]


@pytest.mark.parametrize("backend", CONFINED)
@pytest.mark.parametrize(
    ("limit", "program"),
    [
        ("time", "while True: pass"),
        ("time", "import time; time.sleep(3600)"),
        ("memory", "import time; held = b'x' * 2**27; time.sleep(3600)"),
        ("processes", "import os, time\nfor _ in range(12): os.fork() or time.sleep(3600)\ntime.sleep(3600)"),
        ("disk", "for name in range(64): open(str(name), 'wb').write(bytes(2**19))"),
        ("disk", "for name in range(64): open(f'/dev/shm/{name}', 'wb').write(bytes(2**19))"),
        ("output", "while True: print('x' * 1000)"),
    ],
    ids=["computing", "sleeping", "memory", "processes", "disk", "shared memory", "output"],
)
def test_a_command_ends_at_its_limit_and_the_sandbox_goes_on(limit, program, backend):
    with Sandbox(backend=backend, memory_mib=64, processes=8, disk_mib=4, output_mib=1) as sandbox:
        done = python(sandbox, program, seconds=0.2 if limit == "time" else 30)
        assert (done.limit, done.ok) == (limit, False) and len(done.stdout) <= 2**20
        assert sandbox.run("rm -f ./*; echo on").stdout == "on\n"


@pytest.mark.parametrize("backend", ALL)
def test_what_a_command_leaves_running_ends_with_it(backend):
    command, mark = marked_sleep()
    with Sandbox(backend=backend) as sandbox:
        assert sandbox.run(f"(setsid {command} &) ; sleep 0.1").ok
        assert not sleeping(mark)


@needs_a_sandbox
def test_a_command_cannot_end_or_stop_its_supervisor():
    with Sandbox(backend="bubblewrap") as sandbox:
        sandbox.run("kill -STOP 1; kill -INT 1; kill -KILL 1; echo '{}' > /proc/1/fd/1")
        assert sandbox.run("echo on").stdout == "on\n"


@pytest.mark.parametrize("backend", ALL)
def test_it_ends_when_its_owner_is_killed(backend):
    command, mark = marked_sleep()
    program = "import sys, megatron_rl; megatron_rl.Sandbox(backend=sys.argv[1], seconds=600).run(input())"
    with subprocess.Popen([sys.executable, "-c", program, backend], stdin=subprocess.PIPE, text=True) as owner:
        print(command, file=owner.stdin, flush=True)
        wait_until(lambda: sleeping(mark))
        below = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert not psutil.wait_procs(below, 30)[1]


@needs_a_sandbox
def test_a_cancelled_command_ends():
    command, mark = marked_sleep()

    async def scenario():
        sandbox = Sandbox(seconds=600)
        running = asyncio.create_task(sandbox.arun(command))
        await asyncio.to_thread(wait_until, lambda: sleeping(mark))
        running.cancel()
        await asyncio.to_thread(wait_until, lambda: not sleeping(mark), 30)

    asyncio.run(scenario())


@needs_a_sandbox
def test_an_environment_keeps_one_across_turns_and_it_ends_with_the_episode(with_service, tmp_path):
    from tests.helpers import sandboxes

    environment = {"name": "tests.helpers.sandboxes:Shell", "max_turns": 3}
    changes = task(tmp_path, range(4), environment=environment, reward={"fn": None, "workers": None})
    changes["rollout"] = {"max_new_tokens": 30}
    with mock.patch.object(sandboxes.Shell, "made", []) as made:
        batch = with_service(answered(lambda *_: "echo x >> f; wc -l < f"), changes)
    assert {sum(turn.reward for turn in each.turns) for each in batch.trajectories} == {1 + 2 + 3}
    assert len(made) == 12
    for sandbox in made:  # which the environment has never closed
        with pytest.raises(SandboxError, match="its episode has ended"):
            sandbox.run("true")


@pytest.mark.parametrize("has_a_broken_one", [False, True])
def test_without_a_sandbox_check_refuses_and_says_what_to_install(has_a_broken_one, live_config, tmp_path, monkeypatch):
    rows = write_lines(tmp_path / "code.jsonl", [{"prompt": f"{i}", "test_list": ["assert f()"]} for i in range(4)])
    config = live_config({"data": {"train": rows}, "reward": {"fn": "code"}})
    if has_a_broken_one:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(backends, "_first_that_works", backends._first_that_works.__wrapped__)
    with pytest.raises(InputError, match="apt-get install bubblewrap") as refusal:
        preflight(config, [], 1)
    assert ("No permissions" in str(refusal.value)) == has_a_broken_one
    cautions = preflight(config, ["sandbox.backend=unconfined"], 1).inspection.cautions
    assert any("can do all that you can" in caution for caution in cautions)


def test_settings_that_make_no_sense_are_refused():
    with pytest.raises(InputError, match="did you mean seconds"):
        Sandbox(second=1)
    with pytest.raises(InputError, match="needs Apptainer"):
        Sandbox(backend="unconfined", image="a.sif").run("true")
