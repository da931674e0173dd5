"""The defaults that follow other keys."""

import pytest

from megatron_rl.job.preflight import preflight
from megatron_rl.runtime.errors import InputError
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import metrics

STALE_ROUTES = {"rollout": {"max_staleness": 1}, "algorithm": {"replay_routes": True}}


def test_replayed_routes_keep_their_cache_across_a_sync(live_config):
    def keeps_cache(*overrides):
        file = live_config(STALE_ROUTES, family="qwen3-moe")
        return preflight(file, overrides, 1, read_data=False).config.rollout.keep_cache

    assert keeps_cache()
    assert not keeps_cache("rollout.max_staleness=0") and not keeps_cache("algorithm.replay_routes=false")
    assert not keeps_cache("rollout.colocate=true")


def test_replayed_routes_cannot_do_without_their_cache(live_config):
    with pytest.raises(InputError, match="rollout.keep_cache: must be true"):
        preflight(live_config(STALE_ROUTES, family="qwen3-moe"), ["rollout.keep_cache=false"], 1, read_data=False)


def test_a_stale_steps_loss_is_weighted_by_the_capped_ratio(replay_config, model, ranks, tmp_path):
    lines = reference.rollouts(model(), steps=1, noise=0)
    for turn in (turn for line in lines for turn in line["turns"]):
        turn["logprobs"] = [logprob - 1 for logprob in turn["logprobs"]]  # so every ratio is e, which is capped at 2
    file = replay_config({"algorithm": {"minibatches": 1}, "rollout": {"max_staleness": 1}}, lines=lines, steps=1)

    def loss(name, *overrides):
        assert ranks(1).run(train_here, file, f"run.dir={tmp_path / name}", *overrides) == [None]
        return metrics(tmp_path / name, "train/loss")[0]

    unweighted = loss("off", "algorithm.correction.max_weight=null")
    assert abs(unweighted) > 0.01 and loss("default") == pytest.approx(2 * unweighted, rel=1e-5)


@pytest.mark.parametrize("key", ["rollout.max_staleness=0", "algorithm.old_logprobs=rollout"])
def test_nothing_is_weighted_where_no_lag_is_left(key, live_config):
    checked = preflight(live_config({"rollout": {"max_staleness": 1}}), [key], 1, read_data=False)
    assert checked.config.algorithm.correction.max_weight is None and checked.inspection.cautions == []
