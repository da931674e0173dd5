"""Objectives on token sets: whole replayed jobs against autograd, and expected gradients by enumeration."""

import pytest
import torch

from megatron_rl import InputError, Policy, Sample
from tests.helpers import reference, token_sets
from tests.helpers.gradients import REVEALING, SCALE
from tests.helpers.ranks import train_here, world
from tests.helpers.support import ROOT, merged, metrics, tier_for
from tests.helpers.token_sets import TEACHER_TOP, distribution, of_the_response, truncated

CENTERING = {"loss_fn": "score_centering", "loss_fn_config": {"top_tokens": 4}}
DPPO = {"loss_fn": "dppo", "loss_fn_config": {"delta_low": 0.01, "delta_high": 0.01}}
TEACHER = {"distillation": {"coef": 0.7, "top_tokens": TEACHER_TOP}}
USERS = {
    "loss_fn": f"{ROOT}/tests/helpers/token_sets.py:reverse_divergence",
    "distillation": {"top_tokens": TEACHER_TOP},
}
CASES = {  # ranks, the layout, the algorithm
    "centering and a teacher": (1, {}, CENTERING | TEACHER),
    "centering over tensor ranks": (2, {"tensor": 2}, CENTERING | TEACHER | {"entropy_coef": 0.1}),
    "dppo over context ranks": (2, {"context": 2}, DPPO | {"kl_penalty_coef": 0.5, "reference": "qwen3"}),
    "gspo with turns longer than a chunk": (1, {}, {"loss_fn": "gspo", "old_logprobs": "rollout"}),
    "a user's loss in a pipeline": (2, {"pipeline": 2}, USERS),
    "every dimension": (8, {"tensor": 2, "pipeline": 2, "context": 2}, CENTERING | TEACHER),
}


def token_losses(algorithm, whole, turn, advantage):
    logprobs = truncated(whole, turn.get("kept_tokens"))
    if algorithm["loss_fn"] == "gspo":
        new = of_the_response(logprobs, turn)
        ratio = (new - new.detach() + (new - torch.tensor(turn["logprobs"])).mean().detach()).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.9997, 1.0004) * advantage)
    if algorithm is USERS:
        ids, teacher = torch.tensor(turn["teacher_top_tokens"]), torch.tensor(turn["teacher_top_logprobs"])
        return token_sets.reverse_divergence(whole.gather(1, ids), teacher, ids)[0]
    losses = getattr(token_sets, algorithm["loss_fn"])(logprobs, turn, advantage)
    if "distillation" in algorithm:
        losses = losses + 0.7 * token_sets.teacher_divergence(whole, turn)
    return losses + algorithm.get("entropy_coef", 0) * (whole.exp() * whole).sum(1)


def expected_step(folder, other_folder, lines, algorithm):
    """The loss and the gradient's norm under dr_grpo and prompt_mean, and the teacher's mean divergence."""
    policy, other = reference.load(folder), reference.load(other_folder)
    rows = []
    for line in lines:
        group = [each["turns"] for each in lines if each["group"] == line["group"]]
        returns = [sum(turn["reward"] for turn in turns) for turns in [line["turns"], *group]]
        tokens = sum(len(turn["response"]) for turns in group for turn in turns)
        for turn in line["turns"]:
            whole = distribution(policy, turn)
            old, ref = (truncated(each, turn.get("kept_tokens")) for each in (whole, distribution(other, turn)))
            drift = (of_the_response(old, turn) - of_the_response(ref, turn)).detach()
            rows.append((whole, turn, returns[0] - sum(returns[1:]) / len(group), 4 * tokens, drift))
    mean_drift = torch.cat([row[-1] for row in rows]).mean()
    loss = 0
    for whole, turn, advantage, divisor, drift in rows:
        adjusted = advantage + algorithm.get("kl_penalty_coef", 0) * (mean_drift - drift)
        loss += token_losses(algorithm, whole, turn, adjusted).sum() / divisor
    loss.backward()
    divergence = torch.cat([token_sets.teacher_divergence(*row[:2]) for row in rows]).mean()
    return loss.item(), torch.nn.utils.get_total_norm([p.grad for p in policy.parameters()]).item(), divergence.item()


def assert_matches(name, run_job, model, replay_config, tmp_path):
    _, parallel, algorithm = CASES[name]
    lines = token_sets.rollouts_with_sets(model())
    common = {"advantage": "dr_grpo", "aggregation": "prompt_mean", "minibatches": 1}
    changes = {"algorithm": common | algorithm, "parallel": parallel, "train": {"head_chunk_tokens": 5}}
    if "reference" in algorithm:
        changes = merged(changes, {"algorithm": {"reference": model("qwen3")}})
    assert set(run_job(replay_config(changes, lines=lines, steps=1))) == {None}
    (row,) = metrics(tmp_path / "run")
    loss, norm, divergence = expected_step(model(), model("qwen3"), lines, algorithm)
    assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss, norm), rel=1e-4)
    if algorithm.get("distillation", {}).get("coef"):
        assert row["train/teacher_kl"] == pytest.approx(divergence, rel=1e-4)
    if algorithm is USERS:
        assert row["loss/ids"] == TEACHER_TOP
    if algorithm["loss_fn"] in ("dppo", "score_centering"):
        assert 0 < row["train/clip_fraction"] < 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier_for(case[0])) for name, case in CASES.items()])
def test_a_step_matches_autograd(name, model, ranks, replay_config, tmp_path):
    assert_matches(name, lambda config: ranks(CASES[name][0]).run(train_here, config), model, replay_config, tmp_path)


@pytest.mark.slow
@pytest.mark.cuda_path
def test_a_step_on_cuda_matches_autograd(model, cuda_ranks, replay_config, tmp_path):
    def run_job(config):
        return cuda_ranks(2).run(train_here, config, "run.device=cuda")

    assert_matches("centering over tensor ranks", run_job, model, replay_config, tmp_path)


PROMPT = [5, 6, 7]
REWARDS = torch.arange(259).remainder(5).float()


def revealed_gradient(folder, target, batch, *loss):
    """Of the summed loss. Also gives the policy's logprobs."""
    world()
    policy = Policy(folder, dtype="float32", device="cpu", temperature=0.7, optimizer=REVEALING)
    try:
        logprobs = policy.logprobs(batch)
        policy.forward_backward(batch, *loss)
        policy.optim_step()
        policy.save(target)
    finally:
        policy.close()
    before, after = (torch.nn.utils.parameters_to_vector(reference.load(x).parameters()) for x in (folder, target))
    return ((before - after) / SCALE * len(batch)).detach().numpy(), logprobs


@pytest.fixture
def expected_gradient(model, ranks, tmp_path):
    """expected_gradient(sampler, advantages, loss, **sets): every possible token, weighted by its chance."""

    def compute(sampler, advantages, *loss, **sets):
        batch = []
        for token in sampler.isfinite().nonzero()[:, 0].tolist():
            chance, logprob = sampler[token].exp().item(), [sampler[token].item()]
            batch.append(
                Sample(PROMPT, [token], advantages[token].item(), logprob, chance, sampler_logprobs=logprob, **sets)
            )
        target = tmp_path / str(len(list(tmp_path.iterdir())))
        ((gradient, logprobs),) = ranks(1).run(revealed_gradient, model(), target, batch, *loss)
        return torch.tensor(gradient), torch.tensor(logprobs)[:, 0]

    return compute


def test_the_expected_gradient_is_that_of_the_truncated_distribution(expected_gradient, model):
    policy = reference.load(model())
    whole = distribution(policy, {"prompt": PROMPT, "response": [0]})
    ordered = whole[0].exp().sort(descending=True)
    kept = [ordered.indices[ordered.values.cumsum(0) - ordered.values <= 0.8].tolist()]
    (sampler,) = truncated(whole, kept)
    (-(sampler.exp() * REWARDS).sum()).backward()
    exact = torch.cat([parameter.grad.flatten() for parameter in policy.parameters()])

    replayed, logprobs = expected_gradient(sampler.detach(), REWARDS, "ppo", kept_tokens=kept)
    assert (replayed - exact).norm() < 1e-3 * exact.norm()
    assert logprobs.exp().sum() == pytest.approx(1, abs=1e-5) and 1 < len(logprobs) < 200
    biased, _ = expected_gradient(sampler.detach(), REWARDS, "importance_sampling")
    assert (biased - exact).norm() > 0.3 * exact.norm()


@pytest.mark.parametrize("kept", [None, 40])
def test_score_centering_over_all_tokens_has_no_expected_gradient_under_a_constant_advantage(
    kept, expected_gradient, model
):
    whole = distribution(reference.load(model()), {"prompt": PROMPT, "response": [0]}).detach()
    stale = (whole + torch.randn(259, generator=torch.Generator().manual_seed(0))).log_softmax(1)
    sets = {"kept_tokens": stale.topk(kept).indices.tolist()} if kept else {}
    sampler = truncated(stale, sets.get("kept_tokens"))
    sets |= {"sampler_top_tokens": [list(range(259))], "sampler_top_logprobs": sampler.numpy()}

    def norm(top_tokens):
        settings = {"top_tokens": top_tokens}
        return expected_gradient(sampler[0], torch.ones(259), "score_centering", settings, **sets)[0].norm()

    assert norm(259) < 1e-3 * norm(1)


def refusal(folder, sample, loss):
    world()
    policy = Policy(folder, dtype="float32", device="cpu")
    try:
        policy.forward_backward([sample], loss)
    except InputError as error:
        return str(error)
    finally:
        policy.close()


def mixes_tokens(logprobs_at_teacher_top):
    return logprobs_at_teacher_top.sum(1) - logprobs_at_teacher_top.mean()


def test_a_policy_names_the_sets_that_it_cannot_use(model, ranks):
    taught = Sample([1], [2], teacher_top_tokens=[[3]], teacher_top_logprobs=[[-1.0]])
    for sample, loss, words in (
        (Sample([1], [2], kept_tokens=[[3]]), "ppo", "batch[0].kept_tokens[0] lacks the token that was sampled"),
        (Sample([1], [2], sampler_logprobs=[-1.0]), "score_centering", "sampler_top_tokens and sampler_top_logprobs"),
        (Sample([1], [2], 1.0), "dppo", "give every sample sampler_logprobs"),
        (Sample([1], [2], 1.0, sampler_logprobs=[5.0]), "dppo", "sampler_logprobs holds a positive number"),
        (taught, mixes_tokens, "mixes tokens"),
    ):
        assert words in ranks(1).run(refusal, model(), sample, loss)[0]
