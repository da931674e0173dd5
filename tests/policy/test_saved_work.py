"""Work that is done once: a prompt across microbatches, and attention's forward pass under recompute."""

from unittest import mock

import pytest
import torch

from megatron_rl import Policy, Sample
from megatron_rl.data import rounds
from megatron_rl.kernels.attention.dispatch import Calls
from megatron_rl.policy.model import Model
from megatron_rl.policy.startup import start_trainer
from tests.helpers import reference
from tests.helpers.gradients import REVEALING, drifted, gradient_errors, held_copies, samples
from tests.helpers.ranks import world
from tests.helpers.support import extended, tier_for

pytestmark = pytest.mark.slow
SMOOTH = "importance_sampling"
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
FULL = {"recompute": "full"}


def one_step(folder, target, parallel, train, dtype):
    """With a budget so small that groups fill several microbatches. Also counts the prefixes that were run."""
    prefixes, run = [], Model.run

    def counting(model, microbatches, *arguments, **keywords):
        prefixes.append(sum(own.prefix_slots is not None and len(own.prefix_slots) > 0 for own in microbatches))
        return run(model, microbatches, *arguments, **keywords)

    train = {"max_tokens_per_microbatch": 44 // parallel.get("context", 1)} | train
    settings = {"dtype": dtype, "device": world().device.type, "temperature": 0.7, "optimizer": REVEALING}
    policy = Policy(folder, parallel=parallel, train=train, **settings)
    # Expert ranks would find padding these uneven rounds too dear.
    with mock.patch.object(Model, "run", counting), mock.patch.object(rounds, "tokens_in_step", return_value=0):
        logprobs = policy.logprobs(samples())
        policy.forward_backward(samples(), SMOOTH, entropy_coef=0.05)
    policy.optim_step()
    policy.save(target)
    copies = held_copies(policy)
    policy.close()
    return prefixes, [value for values in logprobs for value in values], copies


def assert_matches_transformers(results, folder, trained, limit):
    assert all(map(any, zip(*(prefixes for prefixes, *_ in results)))), "a pass had no round"
    expected = reference.gradients(folder, loss_fn=SMOOTH)[2]
    for _, logprobs, _ in results:
        assert (torch.tensor(logprobs) - expected).norm() < limit / 10 * expected.norm()
    errors = gradient_errors(folder, trained, SMOOTH)
    assert max(errors.values()) < limit, errors
    assert drifted(copies for *_, copies in results) == []


ON_CPU = [
    ("qwen3", 1, {}, {}),
    ("qwen2", 2, OVERLAP, FULL | {"recompute_layers": 1}),
    ("llama", 2, {"context": 2}, {"recompute": "attention"}),
    ("qwen3-moe", 2, {"expert": 2}, FULL | {"keep_attention": False}),
    ("qwen3.5", 2, {"context": 2}, FULL),
    ("qwen3.5-text", 1, {}, {}),
    ("deepseek-v3", 2, {"tensor": 2}, FULL),
    ("qwen3-moe", 8, {"tensor": 2, "context": 2, "expert": 4} | OVERLAP, FULL),
]


@pytest.mark.parametrize(
    ("family", "size", "parallel", "train"), [pytest.param(*case, marks=tier_for(case[1])) for case in ON_CPU], ids=str
)
def test_rounds_give_transformers_gradients(family, size, parallel, train, model, ranks, tmp_path):
    results = ranks(size).run(one_step, model(family), tmp_path / "out", parallel, train, "float32")
    assert_matches_transformers(results, model(family), tmp_path / "out", 1e-4)


@pytest.mark.cuda_path
@pytest.mark.parametrize(
    ("family", "size", "parallel", "train", "dtype"),
    [
        ("qwen3", 1, {}, FULL | {"recompute_layers": 1}, "float32"),
        ("qwen2", 2, OVERLAP, {}, "float32"),
        extended("qwen2", 2, {"tensor": 2}, {}, "float32"),
        ("qwen3", 2, {"tensor": 2, "sequence": True}, FULL, "float32"),
        ("qwen3", 2, {"context": 2}, FULL, "bfloat16"),
        extended("qwen3.5-smooth", 1, {}, {}, "bfloat16"),
    ],
    ids=str,
)
def test_rounds_on_cuda(family, size, parallel, train, dtype, model, cuda_ranks, tmp_path):
    results = cuda_ranks(size).run(one_step, model(family), tmp_path / "out", parallel, train, dtype)
    assert_matches_transformers(results, model(family), tmp_path / "out", 1e-4 if dtype == "float32" else 0.1)


def error_of_adding_two_rounds_in_fp8(folder):
    """FP8 is too coarse to compare with transformers, but it rounds each microbatch alike in any pass."""

    def start(world, folder, model, *rest):  # Policy has no FP8 argument
        return start_trainer(world, folder, model.changed({"fp8": True}), *rest)

    def gradient(*prompts):
        policy.forward_backward([Sample([own] * 30, [9 + n] * 20, 1.0) for own in prompts for n in range(2)], SMOOTH)
        result = torch.cat([buffer.grad_data for buffer in policy._trainer.model.flat_buffers])
        policy._trainer.discard_gradient()
        return result

    world()
    with mock.patch("megatron_rl.api.start_trainer", start):
        policy = Policy(folder, device="cuda", train={"max_tokens_per_microbatch": 50})
    together, apart = 2 * gradient(1, 2), gradient(1) + gradient(2)
    policy.close()
    return float((together - apart).norm() / apart.norm())


@pytest.mark.extended
@pytest.mark.cuda_path
def test_in_fp8_a_prefix_does_not_overwrite_its_readers_gradients(model, cuda_ranks):
    assert cuda_ranks(1, te=True).run(error_of_adding_two_rounds_in_fp8, model("qwen3-wide"))[0] < 1e-3


def tokens_computed(folder, parallel, groups):
    train = {"max_tokens_per_microbatch": 512 // parallel.get("context", 1)}
    policy = Policy(folder, dtype="float32", device="cpu", parallel=parallel, train=train)
    batch = [Sample([group] * 256, [sample + 9] * 200, 1.0) for group in range(groups) for sample in range(8)]
    with policy._trainer.packer.one_update():
        policy.forward_backward(batch)
    policy.logprobs(batch[:1])  # which is no part of the update
    tokens = policy._trainer.packer.work.tokens
    policy.close()
    return tokens


@pytest.mark.parametrize(
    ("family", "size", "parallel", "groups"),
    [("qwen3", 1, {}, 1), ("qwen3", 2, {"context": 2}, 1), ("qwen3-moe", 2, {"expert": 2}, 2)],
)
def test_a_replica_computes_little_more_than_its_distinct_tokens(family, size, parallel, groups, model, ranks):
    assert ranks(size).run(tokens_computed, model(family), parallel, groups) == [255 + 8 * 200] * size


def work_of_an_update(folder, train):
    """The calls of attention's kernels in the forward direction, and the runs of each layer."""
    policy = Policy(folder, dtype="float32", device=world().device.type, train=train | {"share_prefixes": False})
    runs = []
    for layer in policy._trainer.model.chunks[0].module.decoder.layers:
        layer.register_forward_pre_hook(lambda layer, _: runs.append(layer.layer_number))
    with mock.patch.object(Calls, "forward", autospec=True, side_effect=Calls.forward) as forward:
        policy.forward_backward(samples())
    policy.close()
    return forward.call_count, [runs.count(number) for number in sorted(set(runs))]


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_recompute_runs_attention_once_and_only_the_layers_that_it_is_told_to(family, model, ranks):
    def work(**train):
        return ranks(1).run(work_of_an_update, model(family), train)[0]

    calls, once = work()
    assert set(once) == {1} and calls == len(once)
    assert work(recompute="attention") == (calls, once)
    assert work(recompute="full") == (calls, [2] * calls)
    assert work(recompute="full", recompute_layers=1) == (calls, [2, *once[1:]])
    assert work(recompute="full", recompute_layers=1, keep_attention=False) == (calls + 1, [2, *once[1:]])
    assert work(recompute="attention", keep_attention=False) == (2 * calls, once)
