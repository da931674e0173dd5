"""Real processes, killed and stopped."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.helpers.ranks import train_here
from tests.helpers.support import (
    Launch,
    assert_same_weights,
    extended,
    gated,
    logged_steps,
    metrics,
    read_lines,
    wait_until,
)

pytestmark = pytest.mark.slow
SERVER = "sglang_cpu"


@pytest.mark.parametrize(("moments", "least_in_a_save"), [(3, 1), extended(10, 3)])
def test_sigkill_at_any_moment_resumes_to_the_same_weights(moments, least_in_a_save, ranks, replay_config, tmp_path):
    config, run, rng = (
        replay_config({"checkpoint": {"every": 1, "keep": 2}, "rollout": {"dump": True}}, steps=24),
        tmp_path / "run",
        random.Random(0),
    )
    ranks(2).run(train_here, config, f"run.dir={tmp_path / 'whole'}", "checkpoint.every=null")
    kills_in_a_save = 0
    for moment in range(moments):
        next_step = max([0, *(int(path.name[5:]) for path in run.glob("checkpoints/step-??????"))]) + 1 + moment % 2
        partial = run / f"checkpoints/step-{next_step:06}.partial"
        with Launch(config, f"checkpoint.background={moment % 3 == 0}", ranks=2) as job:
            job.until(lambda: "back end" in job.output)
            workers = job.workers()
            if moment < 6:
                wait_until(
                    lambda p=partial, n=next_step: any(p.glob("*.distcp")) or logged_steps(run) > n + 1, poll=0.001
                )
            else:
                time.sleep(rng.uniform(0, 0.6))
            for worker in workers:
                worker.kill()
        kills_in_a_save += any(run.glob("checkpoints/*.partial"))
    assert kills_in_a_save >= least_in_a_save
    ranks(2).run(train_here, config)
    assert_same_weights(run / "hf", tmp_path / "whole/hf")
    assert metrics(run, "train/loss") == metrics(tmp_path / "whole", "train/loss")
    assert read_lines(run / "rollouts.jsonl") == read_lines(tmp_path / "whole/rollouts.jsonl")


@pytest.mark.extended
def test_a_hung_rank_ends_the_job_with_every_stack_and_torchrun_resumes_it(replay_config, tmp_path):
    (tmp_path / "loss.py").write_text(
        "import os, pathlib, time\n"
        "def hanging_loss(logprobs):\n"
        f"    due = pathlib.Path('{tmp_path}/run/checkpoints/step-000001').exists()\n"
        "    if due and (os.environ['RANK'], os.environ['TORCHELASTIC_RESTART_COUNT']) == ('1', '0'):\n"
        "        time.sleep(3600)\n"
        "    return -logprobs\n"
    )
    changes = {
        "algorithm": {"loss_fn": f"{tmp_path}/loss.py:hanging_loss"},
        "checkpoint": {"every": 1},
        "run": {"timeout_seconds": 20},
    }
    with Launch(replay_config(changes), ranks=2, options=["--max-restarts=1"]) as job:
        assert job.finish(200) == 0 and "resumed from" in job.output
    assert metrics(tmp_path / "run", "step") == [1, 2, 3]
    assert "hanging_loss" in (tmp_path / "run/logs/rank-1.log").read_text()
    assert "optim_step" in (tmp_path / "run/logs/rank-0.log").read_text()


@pytest.mark.extended
@pytest.mark.parametrize("request_by", ["file", "signal"])
def test_a_stop_waits_for_a_step_that_outlasts_every_timeout(request_by, live_config, sglang, tmp_path):
    gate, changes = gated(tmp_path)
    config = live_config(changes, {"rollout": {"servers": [sglang]}, "run": {"timeout_seconds": 20}})
    with Launch(config, ranks=2, options=["--shutdown-timeout=300"] * (request_by == "signal")) as job:
        job.until((tmp_path / "gate.reached").exists)
        (tmp_path / "run/STOP").touch() if request_by == "file" else job.process.terminate()
        time.sleep(33)  # past torchrun's usual 30 s of grace, and past run.timeout_seconds
        gate.unlink()
        assert job.finish() == 0 or request_by == "signal"
        job.assert_nothing_left()
    assert metrics(tmp_path / "run", "step") == [1] and (tmp_path / "run/checkpoints/step-000001").exists()


@pytest.mark.parametrize("ending", [extended("ctrl-c"), extended("sigkill of rank 0"), "sigkill of torchrun"])
def test_no_process_outlives_the_job(ending, live_config, tmp_path):
    _, changes = gated(tmp_path)
    with Launch(live_config(changes)) as job:
        job.until((tmp_path / "gate.reached").exists)
        assert job.descendants(SERVER)
        listening = [c.laddr.ip for p in job.seen for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening and set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        if ending == "sigkill of rank 0":
            job.workers()[0].kill()
        else:
            job.process.send_signal(signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
        assert job.finish(60) != 0
        job.assert_nothing_left()


def test_killing_a_server_in_generation_and_in_a_sync_loses_nothing(live_config, tmp_path):
    run = tmp_path / "run"
    changes = {
        "run": {"steps": 400},
        "server": {"count": 2},
        "sync": {"bucket_mib": 0.001, "timeout_seconds": 30},
        "rollout": {"max_new_tokens": 48},
        "train": {"skip_zero_gradient": False},
        "optimizer": {"lr": 0.002},
    }

    def said(index, words):
        return (run / f"logs/server-{index}.log").read_text().count(words)

    def kill_at_next(index, words):
        server = next(
            p for p in job.descendants("sglang_cpu") if any(f"server-{index}" in f.path for f in p.open_files())
        )
        group = os.getpgid(server.pid)
        victims = [p for p in job.descendants() if os.getpgid(p.pid) == group]
        count = said(index, words)
        job.until(lambda: said(index, words) > count, poll=0.002)
        for process in victims:
            process.kill()

    with Launch(live_config(changes, {"server": {"args": ["--log-level-http", "info"]}}), ranks=2) as job:
        job.until(lambda: logged_steps(run) >= 1)
        kill_at_next(0, "Prefill batch")
        job.until(lambda: "server 0 is back" in job.output)
        served = said(0, "POST /generate")
        job.until(lambda: said(0, "POST /generate") > served)
        kill_at_next(1, "POST /begin_weight_update")
        job.until(lambda: "server 1 is back" in job.output)
        served = said(1, "POST /generate")
        job.until(lambda: said(1, "POST /generate") > served)
        (run / "STOP").touch()
        assert job.finish() == 0 and "weight sync was interrupted" in job.output
        job.assert_nothing_left()
    rows = metrics(run)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert {(row["rollout/trajectories"], row["rollout/staleness"]) for row in rows} == {(12, 0)}
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-5


@pytest.mark.extended
def test_a_server_that_cannot_start_ends_the_job_with_its_log(live_config):
    with Launch(live_config({"server": {"command": ["sh", "-c", "echo out of luck", "sh"]}})) as job:
        assert job.finish() != 0
        assert "out of luck" in job.output.rstrip("=\n").splitlines()[-1]
