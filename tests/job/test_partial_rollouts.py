"""Colocated jobs with staleness, against real SGLang: every token is checked against the weights that it names."""

import functools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_rl.data.columns.routes import ROUTES
from megatron_rl.data.columns.token_sets import KEPT
from megatron_rl.data.rollout_format import read_line
from megatron_rl.data.sequence import merge_turns
from megatron_rl.models.families import read_architecture
from tests.helpers import reference
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, assert_same_weights, extended, metrics, quick_servers, read_lines
from tests.helpers.token_sets import truncated

STEPS = 10
TOOLS = {"name": f"{ROOT}/tests/helpers/user_code.py:Lookup", "max_turns": 3}
CASES = {
    "one turn": ("llama", {"rollout": {"max_new_tokens": 300}}),
    "tools and routes": (
        "qwen3-moe",
        {"reward": {"fn": None, "workers": None}, "environment": TOOLS, "algorithm": {"replay_routes": True}},
    ),
    "an adapter": ("llama", {"model": {"lora": {"rank": 4}}, "rollout": {"max_new_tokens": 300}}),
    "token sets": ("llama", {"rollout": {"top_p": 0.8}, "algorithm": {"loss_fn": "score_centering"}}),
}


def train_and_keep_each_version(config, folder):
    from megatron_rl.checkpoints.export import export_model
    from megatron_rl.feeds.live import LiveFeed

    publish = LiveFeed.publish

    def export_and_publish(feed, version):
        export_model(feed.gap.trainer.model, Path(folder, str(version)), 2**20)
        return publish(feed, version)

    with mock.patch.object(LiveFeed, "publish", export_and_publish):
        return train_here(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["tools and routes", extended("one turn"), extended("an adapter"), extended("token sets")]
)
def test_each_token_has_the_logprob_and_the_routes_of_the_weights_that_sampled_it(
    case, live_config, model, ranks, tmp_path
):
    family, changes = CASES[case]
    rollout = {"colocate": True, "max_staleness": 5, "steps_ahead": 3, "prompts_per_step": 1, "samples_per_prompt": 2}
    rollout |= {"max_new_tokens": 130, "stop_tokens": list(range(97, 101))}  # so that lengths vary widely
    common = {"run": {"steps": STEPS}, "rollout": rollout, "optimizer": {"lr": 0.003}}
    config = live_config(quick_servers(), common, changes, family=family)
    assert ranks(1).run(train_and_keep_each_version, config, tmp_path / "versions") == [None]

    weights = functools.cache(lambda version: reference.load(tmp_path / f"versions/{version}"))
    has_routes = "routes" in case
    architecture = read_architecture(model(family))
    lines = read_lines(tmp_path / "run/rollouts.jsonl")
    most_versions = 0
    error_of_other_weights = 0
    for line in lines:
        step, trajectory = read_line(line, architecture, ["routes"] * has_routes)
        (sequence,) = merge_turns(trajectory)  # though the weights changed between its turns
        versions = np.concatenate([turn.versions for turn in trajectory.turns])
        assert step - 6 <= versions.min() and versions.max() < step and (np.diff(versions) >= 0).all()
        most_versions = max(most_versions, *(len(set(turn.versions)) for turn in trajectory.turns))
        places = np.flatnonzero(sequence.mask) - 1
        for version in set(versions):
            with torch.no_grad():
                asked = {"output_router_logits": True} if has_routes else {}
                output = weights(version)(torch.tensor([sequence.inputs.tolist()]), **asked)
            kept = sequence.rows(KEPT).tolist() if KEPT in sequence else None
            logprobs = truncated((output.logits[0, places] / 0.8).log_softmax(-1), kept)
            logprobs = logprobs.numpy()[range(len(places)), sequence.targets]
            errors = np.abs(logprobs - sequence["sampler_logprobs"])
            assert errors[versions == version].max() < 1e-3
            error_of_other_weights = max(error_of_other_weights, errors.max())
            if has_routes:
                chosen = np.sort(torch.stack(output.router_logits, 1).topk(2).indices.numpy())
                sampled_here = places[versions == version]
                assert (sequence.input_columns[ROUTES][sampled_here] == chosen[sampled_here]).all()
        for turn in trajectory.turns:
            assert not np.isin(turn.response[:-1], range(97, 101)).any()
    assert most_versions >= 3 and error_of_other_weights > 0.05
    assert sorted({int(line["group"][1:]) for line in lines}) == list(range(STEPS))
    assert metrics(tmp_path / "run", "rollout/untrained_token_fraction") == [0] * STEPS

    replay = (f"run.dir={tmp_path / 'again'}", f"rollout.replay={tmp_path}/run/rollouts.jsonl")
    assert ranks(1).run(train_here, config, *replay) == [None]
    assert_same_weights(tmp_path / "again/hf", tmp_path / "run/hf")
    for name in ("rollout/staleness", "rollout/staleness_mean"):
        assert metrics(tmp_path / "again", name) == metrics(tmp_path / "run", name)
