"""A Tinker server as a user starts it, and what its results are compared with."""

import contextlib
import random

import peft
import tinker
import torch

from megatron_rl.runtime.network import free_port
from tests.helpers import reference
from tests.helpers.support import Launch, quick_servers, write_config

KEY = "tml-for-the-tests-only"
ADAM = tinker.AdamParams(learning_rate=0.05, beta1=0.8, beta2=0.9, eps=0.5, weight_decay=0.1, grad_clip_norm=2.0)


@contextlib.contextmanager
def serving(folder, model, *changes, ranks=1):
    """The job has `client()` for a new session, and its `url`."""
    port = free_port()
    base = {"model": {"path": model}, "tinker": {"enabled": True, "port": port}}
    with Launch(write_config(folder, base, quick_servers(), *changes), ranks=ranks) as job:
        job.until(lambda: "clients set TINKER_BASE_URL" in job.output, 200, poll=0.2)
        job.url = f"http://127.0.0.1:{port}"
        clients = []

        def new_client():
            clients.append(tinker.ServiceClient(base_url=job.url, api_key=KEY))
            return clients[-1]

        job.client = new_client
        job.folder_of = lambda path: folder / "run/tinker" / path.removeprefix("tinker://")
        yield job
    for holder in filter(None, (client._session_holder for client in clients)):
        holder.close()  # or it would send heartbeats to a port that a later test may take


def rows(seed=0, lengths=(1, 9, 30, 14)):
    """Inputs, targets that are not those shifted, and factors of either sign. The last two share their start."""
    chance = random.Random(seed)
    made = [[chance.choices(range(259), k=length) for _ in range(2)] for length in lengths]
    made[-1][0][:10], made[-1][1][:10] = made[-2][0][:10], made[-2][1][:10]
    return [(*pair, [chance.choice((0.0, 0.0, 1.0, -0.5)) for _ in pair[0]]) for pair in made]


def datum(inputs, targets, **more):
    return tinker.Datum(tinker.ModelInput.from_ints(inputs), {"target_tokens": targets} | more)


def weighted(some_rows):
    return [datum(inputs, targets, weights=factors) for inputs, targets, factors in some_rows]


def distribution(model, inputs):
    return model(torch.tensor([inputs]), use_cache=False).logits[0].log_softmax(-1)


def logprobs(model, inputs, targets):
    return distribution(model, inputs)[range(len(targets)), targets]


def cross_entropy(model, some_rows):
    return -sum(logprobs(model, inputs, targets) @ torch.tensor(factors) for inputs, targets, factors in some_rows)


def scored(client, some_rows):
    outputs = client.forward(weighted(some_rows), "cross_entropy").result().loss_fn_outputs
    return torch.cat([output["logprobs"].to_torch() for output in outputs])


@torch.no_grad()
def expected(model, some_rows):
    return torch.cat([logprobs(model, inputs, targets) for inputs, targets, _ in some_rows])


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(reference.load(base), folder, is_trainable=True)


class Adam:
    """With the settings of ADAM. As in a job, vectors do not decay."""

    def __init__(self, model):
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": [each], "weight_decay": 0.1 * (each.dim() > 1)} for each in self.parameters]
        self.optimizer = torch.optim.AdamW(groups, 0.05, (0.8, 0.9), 0.5)

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 2.0)
        self.optimizer.step()


def train(client, some_rows):
    pending = client.forward_backward(weighted(some_rows), "cross_entropy")
    client.optim_step(ADAM).result()
    return pending.result()


@torch.no_grad()
def sampling_gap(sampler, model):
    prompt = [5, 6, 7]
    settings = tinker.SamplingParams(max_tokens=5, stop=[])
    gaps = []
    for sequence in sampler.sample(tinker.ModelInput.from_ints(prompt), 2, settings).result(120).sequences:
        tokens = prompt + sequence.tokens
        gaps.append(torch.tensor(sequence.logprobs) - logprobs(model, tokens[:-1], tokens[1:])[len(prompt) - 1 :])
    return float(torch.cat(gaps).abs().max())
