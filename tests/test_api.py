"""`Policy` with unsound model files, bad arguments and failing losses."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_rl import InputError, Policy, Sample
from megatron_rl.algorithms.loss_config import bind_loss
from megatron_rl.algorithms.loss_probe import require_tokens_apart
from tests.helpers import reference
from tests.helpers.ranks import train_here, world
from tests.helpers.support import metrics, quick_servers, weights

BATCH = [Sample([1, 2, 3], [4, 5, 6], 1.0), Sample([7], [8, 9], -0.5)]


def rewritten(source, target, change, **config):
    shutil.copytree(source, target)
    change(tensors := weights(target))
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors", {"format": "pt"}
    )
    (target / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | config))
    return target


def logprobs_or_refusal(folder, parallel=None):
    world()
    try:
        policy = Policy(folder, dtype="float32", device="cpu", parallel=parallel)
    except InputError as error:
        return str(error)
    try:
        return policy.logprobs(BATCH)
    finally:
        policy.close()


def own_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1


def not_finite(tensors):
    tensors["model.layers.3.mlp.down_proj.weight"][-1, -1] = math.inf


@pytest.mark.parametrize(
    ("change", "words"), [(own_head, "Set tie_word_embeddings to false"), (not_finite, "down_proj.weight holds NaN or")]
)
def test_unsound_weights_are_refused_on_every_rank(change, words, model, ranks, tmp_path):
    results = ranks(2).run(logprobs_or_refusal, rewritten(model(), tmp_path / "model", change))
    assert [words in result for result in results] == [True, True], results


def fuse_experts(tensors):
    for layer in range(4):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}


def head_alone(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


@pytest.mark.parametrize(
    ("family", "change", "parallel"),
    [("qwen3-moe", fuse_experts, {"tensor": 2}), ("qwen3-moe", fuse_experts, {"expert": 2}), ("llama", head_alone, {})],
)
def test_other_ways_to_store_the_same_weights(family, change, parallel, model, ranks, tmp_path):
    folder = rewritten(model(family), tmp_path / "model", change)
    expected = reference.score(reference.load(folder), BATCH[0].prompt, BATCH[0].response, 1.0)[0]
    assert ranks(2).run(logprobs_or_refusal, folder, parallel)[0][0] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_server_starts_from_fused_experts_and_gets_the_trainers(model, live_config, ranks, tmp_path):
    folder = rewritten(model("qwen3-moe"), tmp_path / "model", fuse_experts)
    assert ranks(1).run(train_here, live_config({"model": {"path": folder}}, quick_servers()), timeout=400) == [None]
    assert max(metrics(tmp_path / "run", "rollout/logprob_gap")) < 1e-5


def bad_arguments(folder):
    policy = Policy(folder, dtype="float32", device="cpu")
    assert policy.logprobs(iter(BATCH)) == policy.logprobs(BATCH)
    assert policy.forward_backward(iter(BATCH))["loss"] == policy.forward_backward(BATCH)["loss"]
    policy.forward_backward([Sample([1], [2], torch.ones(1, requires_grad=True), -torch.ones(1).bfloat16())])
    for words, call in [
        ("lr must be", lambda: policy.optim_step(-1e-3)),
        ("lr must be", lambda: policy.optim_step(math.nan)),
        (r"batch\[0\] has 601 tokens, over the model's 512", lambda: policy.logprobs([Sample([1] * 600, [2])])),
        (r"batch\[0\] must be a Sample", lambda: policy.forward_backward([([1], [2])])),
        ("old_logprobs must be finite", lambda: policy.forward_backward([Sample([5], [8, 9], 1.0, [None, -5.0])])),
        ("into a list", lambda: policy.logprobs(BATCH[0])),
        ("is a file", lambda: policy.save(folder / "config.json/out")),
        ("mixes tokens", lambda: policy.forward_backward(BATCH, lambda logprobs: logprobs - logprobs.mean())),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    assert policy.optim_step()["grad_norm"] > 0  # no refusal has cost the gradient
    policy.close()
    other = Policy(folder, dtype="float32", device="cpu")
    policy.close()  # which must leave the other one's process groups alone
    with pytest.raises(InputError, match="closed"):
        policy.logprobs(BATCH)
    other.logprobs(BATCH)
    other.close()


def test_bad_arguments_are_refused_and_change_nothing(model, ranks):
    assert ranks(1).run(bad_arguments, model()) == [None]


def after_a_failing_loss(folder, parallel):
    def loss(logprobs, advantages):
        if (advantages == 77).any():
            raise ZeroDivisionError
        return -logprobs

    world()
    settings = {"optimizer": {"lr": 0.0}, "train": {"max_tokens_per_microbatch": 4}, "parallel": parallel}
    policy = Policy(folder, dtype="float32", device="cpu", **settings)
    policy.forward_backward(BATCH, loss)
    clean = policy.optim_step()["grad_norm"]
    with pytest.raises((ZeroDivisionError, RuntimeError), match="has been discarded"):
        policy.forward_backward([*BATCH, *BATCH, Sample([3], [4], 77.0)], loss)
    with pytest.raises(InputError, match="needs a forward_backward"):
        policy.optim_step()
    policy.forward_backward(BATCH, loss)
    again = policy.optim_step()["grad_norm"]
    policy.close()
    return again == clean


@pytest.mark.parametrize("parallel", [{"pipeline": 2}, {"overlap_grad_reduce": True, "overlap_param_gather": True}])
def test_a_loss_that_raises_leaves_no_partial_gradient_on_any_rank(parallel, model, ranks):
    assert ranks(2).run(after_a_failing_loss, model(), parallel) == [True, True]


@pytest.mark.parametrize(
    ("loss", "mixes"),
    [
        (lambda logprobs, advantages: -logprobs * advantages / advantages.std(), True),
        (lambda logprobs: -logprobs / len(logprobs), True),
        (lambda logprobs: logprobs.cumsum(0), True),
        (lambda logprobs, entropy: -logprobs * (entropy > entropy.quantile(0.8)), True),
        (lambda logprobs: logprobs + (logprobs.sum() - logprobs.sum().detach()), True),
        (lambda logprobs: logprobs * torch.rand_like(logprobs) * logprobs.max(), True),
        (lambda logprobs: logprobs * torch.randn_like(logprobs), False),
        (lambda logprobs, old_logprobs, turn_log_ratio: (logprobs - old_logprobs).exp() * turn_log_ratio, False),
    ],
    ids=range(8),
)
def test_a_loss_that_mixes_tokens_is_told_from_one_that_does_not(loss, mixes):
    try:
        require_tokens_apart(bind_loss(loss, {}), torch.device("cpu"), {})
        refused = False
    except InputError as error:
        refused = "mixes tokens" in str(error)
    assert refused == mixes
