"""Jobs of several nodes that start their own real SGLang servers. The nodes are all on this machine."""

import functools
import os
from unittest import mock

import psutil
import pytest

from megatron_rl.runtime.network import free_port
from tests.helpers.ranks import train_and_listen
from tests.helpers.support import ROOT, Launch, extended, gated, logged_steps, metrics, quick_servers, writer_of

pytestmark = pytest.mark.slow
COLOCATED = {"rollout": {"colocate": True}}
SPANNING = {"server": {"tensor": 2, "nodes": 2}}


@pytest.mark.extended
def test_two_colocated_nodes_lose_a_server_and_no_step_and_leave_nothing(live_config, tmp_path):
    gate, changes = gated(tmp_path)
    until_stopped = {"run": {"steps": 1000}, "optimizer": {"lr": 0.002}, "checkpoint": {"every": 2}}
    config, run, port = live_config(changes, COLOCATED, until_stopped), tmp_path / "run", free_port()

    def node(rank):
        return Launch(config, options=["--nnodes=2", f"--node-rank={rank}", f"--master-port={port}"])

    with node(0) as first, node(1) as second:
        first.until((tmp_path / "gate.reached").exists)
        victim = writer_of(run / "logs/server-1.log", second.descendants())  # the second node's own
        own = [*first.descendants(), *second.descendants()]
        listening = {c.laddr.ip for p in own for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        victim.kill()
        gate.unlink()
        second.until(lambda: (second.descendants(), "server 1 is back" in first.output)[1], poll=0.5)
        steps = logged_steps(run)
        second.until(lambda: logged_steps(run) > steps + 1)
        (run / "STOP").touch()
        assert (first.finish(), second.finish()) == (0, 0)
        first.assert_nothing_left()
        second.assert_nothing_left()
    assert metrics(run, "step") == list(range(1, logged_steps(run) + 1))
    assert set(metrics(run, "rollout/trajectories")) == {12} and max(metrics(run, "rollout/logprob_gap")) < 1e-5


def test_rewards_run_on_both_nodes_and_killing_ones_workers_loses_no_episode(live_config, sglang, tmp_path):
    reward = {"fn": f"{ROOT}/tests/helpers/user_code.py:notes_its_worker", "args": {"folder": tmp_path}, "workers": 4}
    run, port = tmp_path / "run", free_port()

    def workers_of(node, state):
        return [each for each in node.descendants() if (tmp_path / f"{each.pid}.{state}").exists()]

    config = live_config({"run": {"steps": 1000}, "reward": reward, "rollout": {"servers": [sglang]}})
    nodes = [Launch(config, options=["--nnodes=2", f"--node-rank={n}", f"--master-port={port}"]) for n in (0, 1)]
    with nodes[0] as first, nodes[1] as second:
        until = functools.partial(first.until, seconds=120, poll=0.5)
        until(lambda: len(workers_of(first, "worked")) == len(workers_of(second, "worked")) == 2)
        victims = workers_of(second, "worked")
        for victim in victims:
            (tmp_path / f"{victim.pid}.gate").touch()
        until(lambda: workers_of(second, "held"))
        for victim in victims:
            victim.kill()
        steps = logged_steps(run)
        until(lambda: logged_steps(run) > steps and set(workers_of(second, "worked")) - set(victims))
        (run / "STOP").touch()
        assert (first.finish(), second.finish()) == (0, 0)
        first.assert_nothing_left()
        second.assert_nothing_left()
    assert metrics(run, "step") == list(range(1, logged_steps(run) + 1))
    assert set(metrics(run, "rollout/trajectories")) == {12} and set(metrics(run, "rollout/failed_episodes")) == {0}


def train_as_a_node(config, *overrides):
    with mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"):
        return train_and_listen(config, *overrides)


@pytest.mark.parametrize(
    ("family", "changes", "servers"),
    [
        ("llama", [{"parallel": {"pipeline": 2}}], "starting SGLang: 2 servers"),
        ("qwen3", [COLOCATED, SPANNING, {"parallel": {"pipeline": 2}}], "colocated SGLang: 1 server;"),
        extended(
            "qwen3-moe",
            [SPANNING, {"server": {"args": ["--attn-dp-size", 2, "--ep-size", 2]}, "parallel": {"expert": 2}}],
            "starting SGLang: 1 server;",
        ),
    ],
    ids=["a server on each", "one colocated server on both", "data-parallel attention and experts on both"],
)
def test_servers_on_two_nodes_get_the_weights(family, changes, servers, live_config, ranks, tmp_path):
    config = live_config(quick_servers(), *changes, family=family)
    (failure, output), _ = ranks(2).run(train_as_a_node, config, timeout=400)
    assert failure is None and servers in output and "is down" not in output
    assert min(metrics(tmp_path / "run", "train/grad_norm")) > 0
    assert max(metrics(tmp_path / "run", "rollout/logprob_gap")) < 1e-5
