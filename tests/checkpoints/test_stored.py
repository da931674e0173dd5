"""Runs that released versions wrote. Never write one anew: add one for each new format.

Each `format-*-*` folder holds a model and a config, a run of two steps, and in all-steps.jsonl the metrics that the
same release gave for four steps without a stop.
"""

import contextlib
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl.benchmarks.synthetic import TINY_CONFIG
from megatron_rl.cli import main
from megatron_rl.data.rollout_file import RolloutFile
from megatron_rl.job.preflight import preflight
from megatron_rl.models.families import parse_architecture
from megatron_rl.models.hf.reader import WeightFiles
from megatron_rl.models.mapping import tensor_shapes
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, metrics, read_lines, running_sglang, weights

STORED = ROOT / "tests/stored"
# They were written by 2, 4, 2, 2, 4 and 2 ranks.
RANKS = {"1-dense-bfloat16": 2, "1-moe-float32": 2, "1-moe-bfloat16": 2, "1-live": 1, "2-moe-float32": 2}
RANKS |= {"3-lora-critic-float32": 2}


def train_in(folder, *overrides):
    with contextlib.chdir(folder):
        return train_here("config.yaml", *overrides)


def agrees(folder, run):
    # How bfloat16 rounds depends on the processor.
    tolerance = ["--rtol", "0.05", "--atol", "0.005"] if "bfloat16" in folder.name else []
    # By the third step, AdamW has made any change of rounding into a tenth of the gradient's norm: the release that
    # wrote these runs differs from itself by that much in another layout. The resumed run checks steps 3 and 4 instead.
    tolerance += ["--steps", "2"] if "bfloat16" in folder.name and run == "replayed" else []
    return main(["compare", str(folder / run), str(folder / "all-steps.jsonl"), *tolerance]) == 0


def assert_exported_as_stored(exported, run):
    """Copied tensors are bit-equal. Merged ones are computed, and processors differ in whether they fuse the sum."""
    now, then = weights(exported), weights(run / "hf")
    merged = {key.removeprefix("base_model.model.").replace(".lora_A", "") for key in weights(run / "adapter")}
    assert now.keys() == then.keys() and now
    for name, stored in then.items():
        # Of the largest value, since a sum that nearly cancels keeps the rounding of its terms.
        one_rounding = torch.finfo(torch.float32).eps * stored.abs().max().item()
        torch.testing.assert_close(now[name], stored, rtol=0, atol=one_rounding if name in merged else 0)


def test_the_first_stored_run_resumes(ranks, tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path / "run")
    ranks(1).run(train_here, "configs/regression/ppo.yaml", f"run.dir={tmp_path / 'run'}", "run.device=cpu")
    assert metrics(tmp_path / "run", "step") == [1, 2, 3, 4]
    assert main(["compare", str(tmp_path / "run"), "configs/regression/curves/ppo.jsonl"]) == 0


@pytest.mark.parametrize("name", RANKS)
def test_a_stored_run_exports_resumes_compares_and_replays(name, ranks, tmp_path):
    folder = shutil.copytree(STORED / f"format-{name}", tmp_path / name)
    base = ["--base", str(folder / "model")] * ("lora" in name)
    assert main(["export", str(folder / "run"), str(folder / "exported"), *base]) == 0
    assert_exported_as_stored(folder / "exported", folder / "run")
    assert main(["compare", str(folder / "run"), str(folder / "all-steps.jsonl"), "--steps", "2"]) == 0
    for run in ("run", "replayed"):
        overrides = ("parallel.pipeline=1", "rollout.replay=rollouts.jsonl", f"run.dir={run}")
        assert set(ranks(RANKS[name]).run(train_in, folder, *overrides)) == {None}
        assert metrics(folder / run, "step") == [1, 2, 3, 4] and agrees(folder, run)


@pytest.mark.slow
def test_the_stored_live_run_goes_on_to_sample_what_its_release_did(ranks, tmp_path):
    folder = shutil.copytree(STORED / "format-1-live", tmp_path / "live")
    with running_sglang(folder / "model", tmp_path / "server.log") as url:
        assert ranks(1).run(train_in, folder, f"rollout.servers=[{url}]") == [None]
    now, then = (
        [(line["group"], line["turns"][0]["prompt"], line["turns"][0]["response"]) for line in read_lines(file)]
        for file in (folder / "run/rollouts.jsonl", folder / "rollouts.jsonl")
    )
    assert now == then and agrees(folder, "run")


def test_the_digests_that_checkpoints_hold_never_change(tmp_path):
    """Or a later release would refuse to resume, taking the same inputs for other ones."""
    with contextlib.chdir(shutil.copytree(STORED / "format-1-live", tmp_path / "live")):
        checked = preflight(Path("config.yaml"), [], 1)
        model, one_rank = checked.inspection.architecture, SimpleNamespace(rank=0, size=1, all_gather=lambda own: [own])
        assert WeightFiles(Path("model"), model).verify(one_rank) == "3e0e78c68f8b15e5"
        assert (checked.task.train.digest, checked.task.template_digest) == ("f6c27c04e71584a2", "6bf7fc3f63d31779")
        assert RolloutFile(Path("rollouts.jsonl"), model).digests(2) == {"rollouts": "d29cd8a4222dc9b7"}


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("config", "fingerprint"),
    [
        ({"model_type": "llama"}, "a7e42277534e6225"),
        ({"model_type": "mistral", "sliding_window": None}, "5b4070207c9f9edf"),
        ({"model_type": "qwen2"}, "5fa703a5ac37f057"),
        ({"model_type": "qwen3"}, "f6f9822d93d83761"),
        ({"model_type": "qwen3_moe"} | EXPERTS, "bb6121c3bb8d3cab"),
    ],
)
def test_each_familys_fingerprint_is_the_first_releases(config, fingerprint, tmp_path):
    model = parse_architecture(TINY_CONFIG | config)
    shapes = tensor_shapes(model).items()
    tensors = {name: ((torch.arange(math.prod(shape)) + len(name)) % 97 / 64).view(shape) for name, shape in shapes}
    save_file(tensors, tmp_path / "model.safetensors")
    assert WeightFiles(tmp_path, model).fingerprint() == fingerprint
