"""A step through the Tinker SDK beside the same step through `Policy`, and the server's memory over many calls."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import tinker
import torch

from megatron_rl.api import Policy, Sample
from megatron_rl.benchmarks.harness import Bench
from megatron_rl.benchmarks.synthetic import TINY_CONFIG, write_random_model
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.benchmarks.tinker.server import running_server

RANK = 32
GROUP = 8
LORA = {"rank": RANK, "targets": ["all-linear", "lm_head"]}
# SmolLM2-135M's shape.
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}


def run(bench: Bench) -> Iterator[Table]:
    folder = bench.scratch / "model"
    config: dict[str, Any] = TINY_CONFIG | bench.sized({}, SHAPE, SHAPE) | {"tie_word_embeddings": False}
    write_random_model(folder, config, getattr(torch, bench.dtype))
    with running_server(bench, folder, LORA) as (service, server):
        client = service.create_lora_training_client(str(folder), RANK, seed=0).result()
        yield _steps(bench, folder, client, config["vocab_size"])
        yield _memory(bench, client, server)


def _steps(bench: Bench, folder: Path, client: Any, vocab_size: int) -> Table:
    prompt_tokens, response_tokens, groups = bench.sized((8, 8, 1), (128, 128, 1), (1024, 512, 8))
    chance = random.Random(0)
    samples = []
    data = []
    for prompt in (chance.choices(range(vocab_size), k=prompt_tokens) for _ in range(groups)):
        for _ in range(GROUP):
            response = chance.choices(range(vocab_size), k=response_tokens)
            samples.append(Sample(prompt, response))
            weights = [0.0] * (prompt_tokens - 1) + [1 / (groups * GROUP * response_tokens)] * response_tokens
            inputs: Any = {"target_tokens": (prompt + response)[1:], "weights": weights}
            data.append(tinker.Datum(tinker.ModelInput.from_ints((prompt + response)[:-1]), inputs))
    policy = Policy(folder, dtype=bench.dtype, device="cuda" if bench.on_gpu else "cpu", lora=LORA)

    def through_policy() -> list[float]:
        loss = policy.forward_backward(samples, "cross_entropy")["loss"]
        return [loss, policy.optim_step(1e-4)["grad_norm"]]

    def through_the_sdk() -> list[float]:
        output = client.forward_backward(data, "cross_entropy")
        norm = client.optim_step(tinker.AdamParams(learning_rate=1e-4)).result().metrics["grad_norm"]
        return [output.result().metrics["loss:sum"], norm]

    bench.require_close("the SDK", through_the_sdk(), through_policy())
    rows = bench.measure({"Policy": through_policy, "the Tinker SDK": through_the_sdk})
    policy.close()
    batch = f"{groups * GROUP} responses of {response_tokens} tokens, in groups of {GROUP} on {prompt_tokens}"
    return Table(f"a LoRA step: {batch}", rows, ["The SDK also gets the prompts' logprobs. Memory is the client's."])


def _memory(bench: Bench, client: Any, server: psutil.Process) -> Table:
    """A round has 20 calls, and saves and uses one sampler. The first rounds fill the caches, which have limits."""
    inputs: Any = {"target_tokens": [2, 3], "weights": [1.0, 1.0]}
    data = [tinker.Datum(tinker.ModelInput.from_ints([1, 2]), inputs)]

    def one_round() -> None:
        for _ in range(9):
            client.forward_backward(data, "cross_entropy")
            client.optim_step(tinker.AdamParams()).result()
        sampler = client.save_weights_and_get_sampling_client(record_stability_info=True).result()
        sampler.sample(data[0].model_input, 1, tinker.SamplingParams(max_tokens=2)).result()

    rounds = bench.sized(1, 20, 20)
    rows = {}
    resident = {}
    for part in range(1, 5):
        name = f"after {20 * rounds * part:,} calls and {rounds * part} samplers"
        rows[name] = summarise_times([bench.seconds(one_round) for _ in range(rounds)])
        resident[name] = (
            sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 2**20
        )
    return Table("the server over many rounds of 20 calls", rows, columns={"its MiB": resident})
