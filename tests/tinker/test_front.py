"""The parts of the HTTP side that need no trainer: what is refused, results, and whose turn it is."""

import asyncio
import random
from types import SimpleNamespace
from unittest import mock

import pytest
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.types import ForwardBackwardInput, ForwardBackwardRequest

from megatron_rl import InputError
from megatron_rl.cli import main
from megatron_rl.job.preflight import preflight
from megatron_rl.models.hf.overrides import folder_with_overrides
from megatron_rl.runtime.world import World
from megatron_rl.tinker import commands, results
from megatron_rl.tinker.backend import _fingerprint
from megatron_rl.tinker.commands import Serve, Snapshot
from megatron_rl.tinker.datums import Limits, read_batch
from megatron_rl.tinker.records import Records
from megatron_rl.tinker.results import Results, TooManyRequests
from megatron_rl.tinker.store import Address, Facts, Store
from megatron_rl.tinker.turns import Turns
from tests.helpers.support import ROOT, write_config
from tests.helpers.tinker import datum

NAN = float("nan")
RL = {"logprobs": [-1.0, -1.0], "advantages": [1.0, 0.0]}


def read(data, loss, settings=None):
    request = ForwardBackwardRequest(ForwardBackwardInput(data=[data], loss_fn=loss, loss_fn_config=settings), "m", 1)
    return read_batch(forward_backward_request_to_proto(request), Limits(259, 8), Records(0))


@pytest.mark.parametrize(
    ("data", "loss", "settings", "words"),
    [
        (datum([1, 2], [3, 4], **RL), "ppo2", {}, "not served; did you mean ppo"),
        (datum([1, 2], [3, 4], **RL), "cispo", {"beta": 1}, "cispo does not take 'beta'"),
        (datum([1, 2], [3, 4], **RL), "ppo", {"clip_low_threshold": 1.5}, "from 0 to 1"),
        (datum([1, 2], [3, 4], **RL), "ppo", {"clip_low_threshold": "a"}, "finite number"),
        (datum([1, 2], [3, 4], **RL), "dro", {}, "dro needs beta"),
        (datum([1, 2], [3, 4], **RL), "gspo", {}, "needs 'sequence_ratio_mask'"),
        (datum([1, 2], [3, 4], **RL, weights=[1.0, 1.0]), "ppo", {}, "does not take 'weights'"),
        (datum([1, 2], [3, 4], **RL | {"logprobs": [NAN, -1.0]}), "ppo", {}, "logprobs holds NaN"),
        (datum([1, 2], [[3], [4]], **RL), "ppo", {}, "one target at a position"),
        (datum([1, 2], [3], weights=[1.0]), "cross_entropy", {}, r"has the shape \[1\], and needs \[2\]"),
        (datum([1, 2], [3, 4], weights=[NAN, 1.0]), "cross_entropy", {}, "weights holds NaN"),
        (datum([1, -2], [3, 4], weights=[1.0, 1.0]), "cross_entropy", {}, "model_input holds token id -2"),
        (datum([1] * 9, [3] * 9, weights=[1.0] * 9), "cross_entropy", {}, "must have 1 to 8"),
        (datum([], [], weights=[]), "cross_entropy", {}, "must have 1 to 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_training_call_is_refused_by_name(data, loss, settings, words):
    with pytest.raises(InputError, match=words):
        read(data, loss, settings)


def test_a_position_that_is_not_trained_may_have_any_logprob():
    batch = read(datum([1, 2], [3, 4], **RL | {"logprobs": [-1.0, NAN]}), "cispo")
    assert batch.sequences[0]["loss_mask"].tolist() == [True, False]
    assert batch.objective.loss.settings["clip_high_threshold"] == 4


def test_results_do_not_pile_up_and_one_session_cannot_fill_the_server(monkeypatch):
    monkeypatch.setattr(results, "MOST_OPEN", 3)
    monkeypatch.setattr(results, "UNFETCHED_SECONDS", 0.01)
    work = mock.AsyncMock(return_value=b"done")

    async def scenario():
        kept = Results()
        for number in range(1000):
            for _ in range(2):
                kept.start(str(number), "a", 10, work)
                assert await kept.fetch(str(number), 60) == b"done"
        assert (work.call_count, len(kept.fetched), kept.open) == (1000, results.MOST_FETCHED, {})
        for name in "xyz":
            kept.start(name, "a", 10, work)
        with pytest.raises(TooManyRequests):
            kept.start("more", "a", 10, work)
        kept.start("more", "b", 10, work)
        while kept.open:  # nobody fetches them
            await asyncio.sleep(0.01)
        assert not kept.counts and not kept.sizes

    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("colocated", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_sample_gets_its_own_weights_and_nobody_waits_for_ever(seed, colocated):
    chance = random.Random(seed)
    snapshots = [Snapshot(name, None, []) for name in ("base", "a", "b", "unreadable")]

    async def pause():
        for _ in range(chance.randrange(12)):
            await asyncio.sleep(0)

    async def scenario():
        fleet = SimpleNamespace(
            servers=[SimpleNamespace(state="ready")], needs_weights=False, may_start=asyncio.Event()
        )
        fleet.may_start.set()
        fleet.held = snapshots[0]
        turns = Turns(fleet, fleet.held, colocated)

        async def ranks():
            while True:
                command, outcome = await turns.next(60, with_sampling=True), None
                if isinstance(command, Serve) and command.snapshot.name == "unreadable":
                    outcome = InputError("cannot be read")
                elif isinstance(command, Serve):
                    fleet.held = fleet.held if command.only_stale else None
                    await pause()
                    fleet.held, fleet.needs_weights = command.snapshot, False
                    fleet.may_start.set()
                elif colocated:
                    fleet.needs_weights = True
                    fleet.may_start.clear()
                await pause()
                turns.finish(outcome)

        async def sample():
            await pause()
            async with turns.holding(wanted := chance.choice(snapshots)):
                await pause()
                await fleet.may_start.wait()
                assert fleet.held == wanted

        async def train():
            await pause()
            with turns.training():
                await turns.run(commands.Step("m", None))

        loop = asyncio.create_task(ranks())
        tasks = [asyncio.create_task(chance.choice([sample, sample, train])()) for _ in range(40)]
        await pause()
        for task in chance.sample(tasks, 8):
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(each) for each in outcomes} <= {type(None), InputError, asyncio.CancelledError}
        assert not loop.done() and (turns.users, turns.waiting, turns.busy_models) == (0, [], 0)

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_a_replacement_that_is_cut_off_keeps_the_earlier_state(tmp_path):
    store, address = Store(tmp_path), Address("m", "weights", "a")
    (draft := store.new_draft()).mkdir()
    store.publish(
        draft, address, Facts(base_model="b", fingerprint="f", dtype="float32", rank=1, parts={}, model_metadata=None)
    )
    store.folder(address).rename(store.folder(address).with_name(".a.previous"))
    assert Store(tmp_path).addresses() == [address]
    (store.folder(address) / "tinker.json").write_text("{")
    assert store.addresses() == []
    store.delete(address)
    assert not store.folder(address).exists()


def test_a_saved_state_fits_a_model_whether_or_not_it_was_untied(model, tmp_path):
    untied = folder_with_overrides(model("llama"), {"tie_word_embeddings": False}, tmp_path)
    first, second, other = (_fingerprint(each, World.alone()) for each in (model("llama"), untied, model("llama", 1)))
    assert first == second != other


def test_check_knows_a_tinker_config(model, tmp_path, capsys):
    recipe = [f"{ROOT}/configs/recipes/qwen3-8b-lora.yaml", "tinker.enabled=true", f"model.path={model('llama')}"]
    assert main(["check", *recipe, "run.device=cpu", "parallel.tensor=1", "server.tensor=1"]) == 0
    output = capsys.readouterr().out
    assert "up to 32 models" in output and "no effect: run.steps, data." in output
    config = write_config(tmp_path, {"model": {"path": model("llama"), "lora": {}}, "tinker": {"port": 1234}})
    assert preflight(config, ["tinker.enabled=true"], 1).config.model.overrides == {"tie_word_embeddings": False}
    for overrides, words in (
        ([], "tinker.port: has no effect"),
        (["tinker.enabled=true", "parallel.overlap_grad_reduce=true"], "one pass for each step"),
        (["tinker.enabled=true", "data.supervised=true"], "remove one"),
    ):
        with pytest.raises(InputError, match=words):
            preflight(config, overrides, 1)
