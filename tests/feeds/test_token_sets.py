"""Kept sets and top tokens from real SGLang, and the servers that cannot give them."""

import pytest

from megatron_rl import InputError
from megatron_rl.data.columns.token_sets import KEPT, SAMPLER_TOP
from megatron_rl.data.rollout_format import read_line
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import read_architecture
from megatron_rl.runtime.errors import RunError
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.stand_ins import DIAGNOSES, Faulty, collect, sync_with_a_wrong_name
from tests.helpers.support import ROOT, assert_same_weights, metrics, read_lines
from tests.helpers.token_sets import distribution, truncated

CENTERING = {"algorithm": {"loss_fn": "score_centering"}}
CHATTER = {"name": f"{ROOT}/tests/helpers/user_code.py:Chatter", "max_turns": 2}


def sampled_turns(run, folder, step, wanted=()):
    """Each turn's columns, with the distributions of the model in `folder` at its positions."""
    policy = reference.load(folder)
    for line in (line for line in read_lines(run / "rollouts.jsonl") if line["step"] == step):
        for turn, record in zip(read_line(line, read_architecture(folder), wanted)[1].turns, line["turns"]):
            yield turn.columns, distribution(policy, record, 0.8).detach()


@pytest.mark.parametrize("rollout", [{"top_p": 0.8}, {"top_p": 0.8, "top_k": 30}, {}], ids=str)
def test_the_samplers_sets_are_recorded_and_replayed(rollout, live_config, sglang, model, ranks, tmp_path):
    episodes = {"reward": {"fn": None, "workers": None}, "environment": CHATTER, "run": {"steps": 2}}
    config = live_config(CENTERING, episodes, {"rollout": {"servers": [sglang], **rollout}})
    (problem,) = ranks(1).run(train_here, config)
    run, sizes = tmp_path / "run", []
    assert problem is None and max(metrics(run, "rollout/logprob_gap")) < 1e-4 < min(metrics(run, "train/grad_norm"))
    for columns, whole in sampled_turns(run, model(), 1, SAMPLER_TOP[:2]):
        if rollout:
            ordered = whole.exp().sort(descending=True)
            stays = (ordered.values.cumsum(1) - ordered.values <= 0.8)[:, : rollout.get("top_k")]
            expected = [set(ids[: row.sum()].tolist()) for ids, row in zip(ordered.indices, stays)]
            assert list(map(set, columns[KEPT].tolist())) == expected
            sizes += map(len, expected)
        top = truncated(whole, columns[KEPT].tolist() if rollout else None).topk(8)
        assert columns[SAMPLER_TOP.tokens].tolist() == [ids[row.isfinite()].tolist() for row, ids in zip(*top)]
        assert columns[SAMPLER_TOP.logprobs].values == pytest.approx(top.values[top.values.isfinite()], abs=1e-4)
    if rollout:
        binding = sizes.count(rollout.get("top_k")) / len(sizes)
        assert metrics(run, "rollout/top_k_binding_fraction")[0] == binding and (binding > 0) == ("top_k" in rollout)
        assert metrics(run, "rollout/kept_tokens_mean")[0] == pytest.approx(sum(sizes) / len(sizes))
    replay = (f"run.dir={tmp_path / 'again'}", f"rollout.replay={run}/rollouts.jsonl")
    assert ranks(1).run(train_here, config, *replay) == [None]
    assert_same_weights(tmp_path / "again/hf", run / "hf")
    with pytest.raises(InputError, match="has more than 8 ids; lower it"):
        preflight(config, [*replay, f"run.dir={tmp_path / 'wider'}", "algorithm.loss_fn_config.top_tokens=9"], 1)


def train_with_a_tensor_left_out(config):
    with sync_with_a_wrong_name()[0]:
        return train_here(config)


def test_other_weights_are_noticed_even_if_only_one_token_is_ever_kept(live_config, sglang, ranks):
    changes = {"rollout": {"servers": [sglang], "top_p": 1e-6}, "sync": {"method": "broadcast"}}
    config = live_config(changes, {"algorithm": {"entropy_coef": 1.0}, "optimizer": {"lr": 0.05}})
    assert DIAGNOSES["broadcast"] in ranks(1).run(train_with_a_tensor_left_out, config)[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rollout": {"top_p": 0.9}, "server": {"args": ["--speculative-algorithm", "NGRAM"]}}, "gradient is biased"),
        ({"rollout": {"top_k": 3000}}, "needs --sampling-mask-max-tokens 6000"),
        ({"rollout": {"top_p": 0.9}, "server": {"args": ["--sampling-mask-max-tokens", 100]}}, "tokens 2048"),
        ({"algorithm": {"loss_fn": "dppo", "loss_fn_config": {"delta_low": -1}}}, "from 0 to 1"),
        ({"algorithm": {"loss_fn": "score_centering", "loss_fn_config": {"top_tokens": 2.5}}}, "from 1 to 1024"),
        ({"algorithm": {"loss_fn": "score_centering"}, "data": {"supervised": True}}, "use cross_entropy"),
    ],
)
def test_what_cannot_be_exact_is_refused(changes, words, live_config):
    with pytest.raises(InputError, match=words):
        preflight(live_config(changes), [], 1, read_data=False)


def test_check_says_which_top_k_it_chose_and_corrects_no_mismatch_twice(live_config):
    stale = {"rollout": {"top_p": 0.9, "max_staleness": 2}, "algorithm": {"loss_fn": "dppo"}}
    checked = preflight(live_config(stale), [], 1, read_data=False)
    (caution,) = checked.inspection.cautions
    assert "top-k of 1024" in caution and checked.config.algorithm.correction.max_weight is None
    checked = preflight(live_config(stale), ["rollout.top_k=50", "algorithm.correction.max_weight=2"], 1, False)
    (caution,) = checked.inspection.cautions
    assert "a second time" in caution


def test_an_attached_server_that_cannot_report_its_sets_ends_the_run(with_service):
    class Speculating(Faulty):
        def __init__(self):
            super().__init__()
            self.info = {"speculative_algorithm": "EAGLE"}

    for kind, words in ((Speculating, "gradient is biased"), (Faulty, "reply has no output_token_sampling_mask")):
        with pytest.raises(RunError, match=words):
            with_service(lambda service, _: collect(service), {"rollout": {"top_p": 0.9}}, kind=kind)
