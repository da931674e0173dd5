"""The official SDK against one server of two ranks, whose SGLang takes adapters."""

import asyncio
import json
import urllib.error
import urllib.request

import numpy as np
import pytest
import tinker
import torch
from tinker.proto.request_conv import forward_backward_request_to_proto

from megatron_rl.algorithms.losses import score_centering
from tests.helpers import reference
from tests.helpers.support import wait_until
from tests.helpers.tinker import (
    ADAM,
    KEY,
    Adam,
    cross_entropy,
    datum,
    distribution,
    expected,
    logprobs,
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
PROMPT = tinker.ModelInput.from_ints([5, 6, 7, 8])


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    settings = {"model": {"lora": {"rank": 8}}, "tinker": {"adapters_per_batch": 2, "max_models": 3}}
    with serving(tmp_path_factory.mktemp("tinker"), model("qwen3-wide"), settings, ranks=2) as job:
        job.base = model("qwen3-wide")
        yield job


@pytest.fixture
def service(server):
    with server.client() as service:
        yield service


@pytest.fixture
def client(service, server):
    return service.create_lora_training_client(str(server.base), rank=4, seed=1).result()


def copy_of(client, server, name="copy"):
    return with_adapter(server.base, server.folder_of(client.save_weights_for_sampler(name).result().path))


def clipped(r, advantages, low, high):
    return torch.maximum(-r * advantages, -r.clamp(low, high) * advantages)


def of_the_sequence(new, old):
    return ((new - old)[::2].mean().detach() + new - new.detach()).exp()


LOSSES = {  # the settings, and each position's loss
    "importance_sampling": ({}, lambda new, old, a: -(new - old).exp() * a),
    "ppo": ({}, lambda new, old, a: clipped((new - old).exp(), a, 0.8, 1.2)),
    "cispo": ({}, lambda new, old, a: -(new - old).exp().clamp(0, 4).detach() * a * new),
    "dro": ({"beta": 0.3}, lambda new, old, a: -a * new + 0.15 * (new - old) ** 2),
    "gspo": (
        {"clip_low_threshold": 0.7, "clip_high_threshold": 1.3},
        lambda new, old, a: clipped(of_the_sequence(new, old), a, 0.7, 1.3),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_summed_and_its_step_is_adams(name, service, client, server):
    settings, formula = LOSSES[name]
    train(client, rows(1))  # so that both factors have a gradient
    client = service.create_training_client_from_state(client.save_state("start").result().path).result()
    model = copy_of(client, server)
    torch.manual_seed(0)
    data, loss = [], 0
    for inputs, targets, advantages in ROWS:
        new = logprobs(model, inputs, targets)
        old = new.detach() + torch.randn(len(new))
        more = {"sequence_ratio_mask": [1.0 - i % 2 for i in range(len(new))]} if name == "gspo" else {}
        data.append(datum(inputs, targets, logprobs=old, advantages=advantages, **more))
        loss += formula(new, old, torch.tensor(advantages)).sum()
    for call in (client.forward, client.forward_backward):
        result = call(data, name, settings).result()
        assert result.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-3)
        returned = torch.cat([output["logprobs"].to_torch() for output in result.loss_fn_outputs])
        torch.testing.assert_close(returned, expected(model, ROWS), atol=1e-4, rtol=0)
    client.optim_step(ADAM).result()
    Adam(model).step(loss)
    torch.testing.assert_close(scored(client, ROWS), expected(model, ROWS), atol=1e-4, rtol=0)


def test_a_custom_loss_on_several_targets_at_a_position(client, server):
    model = copy_of(client, server)
    inputs = ROWS[2][0]
    torch.manual_seed(0)
    sparse = torch.zeros(len(inputs), 6, dtype=torch.long)
    sparse[::4, :2] = torch.randint(259, sparse[::4, :2].shape)
    all_targets = [torch.randint(259, (len(inputs), 3)), sparse, torch.tensor(ROWS[2][1])]
    data = [datum(inputs, targets, weights=torch.ones(targets.shape)) for targets in all_targets]
    assert data[1].loss_fn_inputs["target_tokens"].sparse_crow_indices

    def loss_of(_, all_logprobs):
        return sum((values[:20].exp() - 0.01).square().sum() for values in all_logprobs) * 100, {}

    whole = distribution(model, inputs)
    loss = loss_of(None, [whole.gather(1, targets.view(len(inputs), -1)) for targets in all_targets])[0]
    assert client.forward_backward_custom(data, loss_of).result().metrics["loss:sum"] == pytest.approx(
        loss.item(), 1e-4
    )
    client.optim_step(ADAM).result()
    Adam(model).step(loss)
    torch.testing.assert_close(scored(client, ROWS), expected(model, ROWS), atol=1e-4, rtol=0)


def with_provenance(sequence, advantage, tokens=None):
    tokens = tokens or sequence.tokens
    before = [0.0] * (PROMPT.length - 1)
    whole = PROMPT.to_ints() + tokens
    inputs = {"logprobs": before + sequence.logprobs, "advantages": before + [advantage] * len(tokens)}
    prompt = {"sequence_id": sequence.sequence_id}
    return datum(whole[:-1], whole[1:], **inputs).with_provenance(
        model_input=[tinker.PromptProvenanceSpan(**prompt, length=len(whole) - 1)],
        loss_fn_inputs=[
            tinker.PromptProvenanceSpan(**prompt, offset=1, length=len(before)),
            tinker.SampledProvenanceSpan(**prompt, length=len(tokens)),
        ],
    )


def test_stable_reinforce_is_score_centering_on_what_was_recorded(client, server):
    sampled_from = copy_of(client, server)
    sampler = client.save_weights_and_get_sampling_client(record_stability_info=True).result()
    sequences = sampler.sample(PROMPT, 3, tinker.SamplingParams(max_tokens=6, stop=[])).result().sequences
    for _ in range(4):
        train(client, rows(1))
    model = copy_of(client, server, "later")
    loss = 0
    for sequence, advantage in zip(sequences, (1.0, -2.0, 0.5)):
        inputs = (PROMPT.to_ints() + sequence.tokens)[:-1]
        new, old = (distribution(each, inputs)[PROMPT.length - 1 :] for each in (model, sampled_from))
        top, picked = old.detach().topk(8), (range(6), sequence.tokens)
        loss += score_centering(
            new[picked], old[picked].detach(), advantage, new.gather(1, top.indices), top.values
        ).sum()
    data = [with_provenance(*pair) for pair in zip(sequences, (1.0, -2.0, 0.5))]
    assert client.forward_backward(data, "stable_reinforce").result().metrics["loss:sum"] == pytest.approx(
        loss.item(), abs=1e-3
    )
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).norm()
    assert client.optim_step(ADAM).result().metrics["grad_norm"] == pytest.approx(norm.item(), 1e-3)
    assert server.output.count("served as score centering") == 1

    cut = sampler.sample(PROMPT, 1, tinker.SamplingParams(max_tokens=6, top_p=0.5)).result().sequences[0]
    for bad, settings, words in (
        (with_provenance(cut, 1.0), {}, "nothing is recorded"),
        (with_provenance(sequences[0], 1.0, sequences[1].tokens), {}, "not the tokens of the sequence"),
        (tinker.Datum(data[0].model_input, data[0].loss_fn_inputs), {}, "provenance of every target"),
        (data[0], {"kl_coeff": 0.1}, "no kl_coeff"),
    ):
        with pytest.raises(tinker.RequestFailedError, match=words):
            client.forward([bad], "stable_reinforce", settings).result()


def test_samples_stop_and_score_as_asked(service, server):
    base = reference.load(server.base)
    sampler = service.create_sampling_client(base_model=str(server.base)).result()

    def sample(**settings):
        return sampler.sample(PROMPT, 2, tinker.SamplingParams(max_tokens=40, seed=3, **settings)).result().sequences

    greedy = sample(temperature=0, stop=[])[0]
    place = next(i for i, token in enumerate(greedy.tokens) if 32 < token < 127)
    assert (len(greedy.tokens), greedy.stop_reason) == (40, "length")
    for stop in ([greedy.tokens[place]], [sampler.get_tokenizer().decode(greedy.tokens[place])]):
        stopped = sample(temperature=0, stop=stop)[0]
        assert (stopped.tokens, stopped.stop_reason) == (greedy.tokens[: place + 1], "stop")
    first, again = ([each.tokens for each in sample()] for _ in range(2))
    assert first == again and first[0] != first[1]

    asked = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
    reply = sampler.sample(
        PROMPT, 1, tinker.SamplingParams(max_tokens=3, stop=[]), **asked, prompt_logprobs_last_n=2
    ).result()
    whole = distribution(base, PROMPT.to_ints() + reply.sequences[0].tokens[:-1]).detach()
    assert reply.prompt_logprobs == [None, None, *(pytest.approx(whole[i, i + 6].item(), abs=1e-4) for i in (1, 2))]
    tops = [*reply.topk_prompt_logprobs[2:], *reply.sequences[0].topk_logprobs]
    for top, row, count in zip(tops, whole[1:], (3, 3, 2, 2, 2), strict=True):
        np.testing.assert_allclose(top, list(zip(*reversed(row.topk(count)))), atol=1e-4)
    for settings, words in (({"max_tokens": 600}, "context window"), ({"top_p": 0}, "top_p"), ({"stop": [999]}, "999")):
        with pytest.raises(tinker.RequestFailedError, match=words):
            sampler.sample(PROMPT, 1, tinker.SamplingParams(**settings)).result()


def test_more_samplers_than_a_server_holds_keep_their_weights_and_one_in_flight_follows(client, server):
    following = client.save_weights_and_get_sampling_client(kind="inflight").result()
    pairs = []
    for step in range(6):
        train(client, ROWS)
        pairs.append((client.save_weights_and_get_sampling_client().result(), copy_of(client, server, str(step))))
        assert sampling_gap(*pairs[-1]) < 1e-3
    client.save_weights_and_get_sampling_client(kind="inflight").result()

    async def all_at_once():
        return await asyncio.gather(*(asyncio.to_thread(sampling_gap, *pair) for pair in pairs))

    assert (
        max(max(asyncio.run(all_at_once())) for _ in range(5)) < 1e-4 and sampling_gap(following, pairs[-1][1]) < 1e-3
    )
    assert sampling_gap(pairs[0][0], pairs[-1][1]) > 0.05


def test_a_step_after_a_failed_pass_is_refused_unless_the_client_has_sent_another(client, server):
    model = copy_of(client, server)
    bad = weighted([([5, 6], [7, 999], [1.0, 1.0])])
    pipeline = [client.forward_backward(data, "cross_entropy") for data in (weighted(ROWS), bad, weighted(ROWS))]
    with pytest.raises(tinker.RequestFailedError, match="the gradient was dropped"):
        client.optim_step(ADAM).result()
    with pytest.raises(tinker.RequestFailedError, match=r"data\[0\]: target_tokens holds token id 999"):
        pipeline[1].result()
    with pytest.raises(tinker.RequestFailedError, match="needs a forward_backward"):
        client.optim_step(ADAM).result()
    with pytest.raises(tinker.RequestFailedError):
        client.forward_backward(bad, "cross_entropy").result()
    train(client, ROWS)
    Adam(model).step(cross_entropy(model, ROWS))
    torch.testing.assert_close(scored(client, ROWS), expected(model, ROWS), atol=1e-4, rtol=0)


def post(server, route, body, key=KEY):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(
            urllib.request.Request(f"{server.url}/api/v1/{route}", data, {"X-API-Key": key})
        ) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_a_request_that_comes_again_runs_once(client, server):
    model = copy_of(client, server)
    given = tinker.types.ForwardBackwardInput(data=weighted(ROWS), loss_fn="cross_entropy")
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=given, model_id=client.model_id, seq_id=5)
    body = forward_backward_request_to_proto(request).SerializeToString()
    step = {"model_id": client.model_id, "seq_id": 6, "adam_params": ADAM.model_dump()}
    replies = [post(server, *call) for call in [("forward_backward", body)] * 2 + [("optim_step", step)] * 2]
    assert replies[0] == replies[1] != replies[2] == replies[3]
    answers = [
        post(server, "retrieve_future", {"request_id": json.loads(replies[2][1])["request_id"]}) for _ in range(2)
    ]
    cross_entropy(model, ROWS).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]).norm()
    assert answers[0] == answers[1] and json.loads(answers[0][1])["metrics"]["grad_norm"] == pytest.approx(
        norm.item(), 1e-4
    )
    for route, data, key, status in (
        ("optim_step", step, "tml-other", 401),
        ("optim_step", step | {"momentum": 1}, KEY, 400),
        ("forward_backward", b"\xff", KEY, 400),
        ("create_session", b" " * (2**25 + 1), KEY, 413),
        ("retrieve_future", {"request_id": "none"}, KEY, 410),
        ("copy_weights", {}, KEY, 404),
    ):
        assert post(server, route, data, key)[0] == status


def test_what_is_saved_is_listed_and_stays_until_it_is_deleted(server):
    with server.client() as service:
        client = service.create_lora_training_client(str(server.base), 2, user_metadata={"renderer": "a"}).result()
        state = client.save_state("one", ttl_seconds=3600).result().path
        weights = client.save_weights_for_sampler("one").result().path
        client.save_weights_and_get_sampling_client().result()
        for call, name, words in (
            (client.save_state, "one", "overwrite=True"),
            (client.save_weights_for_sampler, "one", "never change"),
            *((client.save_state, name, "must have up to 200") for name in ("../up", "a/b", "..", "", "x" * 201)),
        ):
            with pytest.raises(tinker.RequestFailedError, match=words):
                call(name).result()
        assert client.save_state("one", overwrite=True).result().path == state
    wait_until(lambda: not list(server.folder_of(".scratch").iterdir()), 30)

    with server.client() as service:
        rest = service.create_rest_client()
        assert {each.tinker_path for each in rest.list_checkpoints(client.model_id).result().checkpoints} == {
            state,
            weights,
        }
        run = rest.get_training_run_by_tinker_path(state).result()
        assert (run.lora_rank, run.user_metadata, run.last_checkpoint.tinker_path) == (2, {"renderer": "a"}, state)
        assert rest.get_weights_info_by_tinker_path(state).result().lora_rank == 2
        assert client.model_id in [each.training_run_id for each in rest.list_training_runs(100).result().training_runs]
        sampler = service.create_sampling_client(weights).result()
        assert sampling_gap(sampler, reference.load(server.base)) < 1e-3
        rest.delete_checkpoint_from_tinker_path(weights).result()
        assert not server.folder_of(weights).exists() and server.folder_of(state).exists()
        with pytest.raises(tinker.RequestFailedError, match="has been deleted"):
            sampling_gap(sampler, None)
        for path in (weights, "tinker://../weights/one", f"{state}/../.."):
            with pytest.raises(tinker.RequestFailedError, match="nothing saved|no path like"):
                service.create_training_client_from_state(path).result()


def test_a_client_that_fails_loses_no_step(server):
    with pytest.raises(ZeroDivisionError), server.client() as service:
        client = service.create_lora_training_client(str(server.base), 4).result()
        train(client, ROWS)
        trained = scored(client, ROWS)
        raise ZeroDivisionError
    saved = server.folder_of(f"{client.model_id}/weights/unsaved")
    wait_until(saved.exists, 30)
    torch.testing.assert_close(expected(with_adapter(server.base, saved), ROWS), trained, atol=1e-4, rtol=0)


def test_a_model_that_cannot_be_had_is_refused(service, server):
    base = str(server.base)
    for arguments, words in (
        ({"base_model": "Qwen/Qwen3-8B"}, "this server has the model"),
        ({"base_model": base, "rank": 9}, "from 1 to 8"),
        ({"base_model": base, "rank": 0}, "all weights train"),
        ({"base_model": base, "rank": 4, "optimizer": tinker.types.DimuonOptimizerConfig()}, "dimuon"),
    ):
        with pytest.raises(tinker.RequestFailedError, match=words):
            service.create_lora_training_client(**arguments).result()
