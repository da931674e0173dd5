"""Servers that hold one set of weights at a time, a model that trains whole, and restarts."""

import copy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tinker
import torch

from tests.helpers import reference
from tests.helpers.support import extended, writer_of
from tests.helpers.tinker import (
    ADAM,
    Adam,
    cross_entropy,
    expected,
    rows,
    sampling_gap,
    scored,
    serving,
    train,
    weighted,
    with_adapter,
)

pytestmark = pytest.mark.slow
ROWS = rows()


def assert_same(client, model):
    torch.testing.assert_close(scored(client, ROWS), expected(model, ROWS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rollout": {"colocate": True}}),
        extended("qwen3-moe", {}),
        extended("qwen3-wide-tied", {"rollout": {"colocate": True}}),
    ],
    ids=["tied, merged and colocated", "experts, merged", "tied, an adapter and colocated"],
)
def test_samplers_keep_their_weights_and_a_killed_server_goes_on_from_a_saved_state(family, settings, model, tmp_path):
    base = model(family)
    with serving(tmp_path, base, {"model": {"lora": {"rank": 4}}}, settings) as server:
        service = server.client()
        client = service.create_lora_training_client(str(base), 4, seed=0).result()
        pairs = [(service.create_sampling_client(base_model=str(base)).result(), reference.load(base))]
        for step in "ab":
            train(client, ROWS)
            path = client.save_weights_for_sampler(step).result().path
            pairs.append((service.create_sampling_client(path).result(), with_adapter(base, server.folder_of(path))))
        state = client.save_state("two").result().path
        client.forward_backward(weighted(ROWS), "cross_entropy").result()  # whose gradient must outlast the samples
        with ThreadPoolExecutor(3) as threads:
            assert max(threads.map(sampling_gap, *zip(*pairs))) < 1e-3
        assert sampling_gap(pairs[1][0], pairs[2][1]) > 0.01
        client.optim_step(ADAM).result()
        unbroken = scored(client, ROWS)
        server.kill()
    with serving(tmp_path, base, {"model": {"lora": {"rank": 8}}, "parallel": {"tensor": 2}}, ranks=2) as server:
        service = server.client()
        client = service.create_training_client_from_state_with_optimizer(state).result()
        train(client, ROWS)
        torch.testing.assert_close(scored(client, ROWS), unbroken, atol=1e-4, rtol=0)
        assert sampling_gap(service.create_sampling_client(path).result(), pairs[2][1]) < 1e-3


@pytest.mark.extended
def test_the_benchmark_runs():
    command = [sys.executable, "-m", "megatron_rl.cli", "bench", "tinker", "--small", "--repeats=1"]
    assert "after 80 calls and 4 samplers" in subprocess.check_output(command, text=True)


def test_one_client_trains_all_weights(model, tmp_path):
    base = model("qwen3")
    trained = reference.load(base)
    adam = Adam(trained)
    with serving(tmp_path, base, {"parallel": {"pipeline": 2}}, ranks=2) as server:
        with server.client() as service:
            client = service.create_lora_training_client(str(base)).result()
            pairs = [(service.create_sampling_client(base_model=str(base)).result(), reference.load(base))]
            for step in range(6):
                train(client, ROWS)
                adam.step(cross_entropy(trained, ROWS))
                named = client.save_weights_for_sampler("first").result().path if step == 0 else None
                sampler = (
                    service.create_sampling_client(named) if named else client.save_weights_and_get_sampling_client()
                )
                pairs.append((sampler.result(), copy.deepcopy(trained)))
            state = client.save_state("six").result().path
            assert max(sampling_gap(*pairs[index]) for index in (6, 0, 1, 3)) < 1e-3
            with pytest.raises(tinker.RequestFailedError, match="only the last 4"):
                sampling_gap(*pairs[2])
            assert_same(client, trained)
        with server.client() as service:
            assert_same(service.create_lora_training_client(str(base), 0).result(), pairs[0][1])
        service = server.client()
        client = service.create_training_client_from_state_with_optimizer(state).result()
        train(client, ROWS)
        adam.step(cross_entropy(trained, ROWS))
        assert_same(client, trained)
        client.forward_backward(weighted(ROWS), "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=1e39)).result()
        with pytest.raises(tinker.RequestFailedError, match="not finite"):
            client.save_weights_for_sampler("broken").result()
        server.workers()[0].send_signal(signal.SIGINT)
        assert server.finish(60) == 0
        server.assert_nothing_left()
    assert server.folder_of(f"{client.model_id}/weights/unsaved").exists()


@pytest.mark.extended
def test_a_silent_client_loses_its_place_and_no_step_and_a_dead_server_no_sample(model, tmp_path):
    base = model("qwen3-wide")
    settings = {"model": {"lora": {"rank": 4}}, "tinker": {"max_models": 1}, "server": {"command": None}}
    with serving(tmp_path, base, settings) as server:
        first = server.client()
        client = first.create_lora_training_client(str(base), 4).result()
        train(client, ROWS)
        before = scored(client, ROWS)
        with pytest.raises(tinker.RequestFailedError, match="tinker.max_models"):
            first.create_lora_training_client(str(base), 4).result()
        first.holder.close()  # which ends its heartbeats
        service = server.client()
        service.create_lora_training_client(str(base), 4).result()
        unsaved = f"tinker://{client.model_id}/weights/unsaved"
        torch.testing.assert_close(
            expected(with_adapter(base, server.folder_of(unsaved)), ROWS), before, atol=1e-4, rtol=0
        )
        service.close("success").result()

        client = server.client().create_training_client_from_state(unsaved).result()
        pair = (client.save_weights_and_get_sampling_client().result(), with_adapter(base, server.folder_of(unsaved)))
        assert sampling_gap(*pair) < 1e-3
        writer_of(tmp_path / "run/logs/server-0.log", server.descendants()).kill()
        assert sampling_gap(*pair) < 1e-3 and "is down" in server.output
