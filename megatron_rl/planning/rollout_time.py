"""Models how long servers take to generate a step, without rewards or tools. No trace or card has checked it."""

from megatron_rl.config.schema import Config
from megatron_rl.models.architecture import Architecture
from megatron_rl.planning import hardware
from megatron_rl.planning.memory import value_bytes
from megatron_rl.planning.server_memory import ServerMemory
from megatron_rl.planning.workload import Workload

LAYER_SECONDS = 4e-5  # the least that a layer takes in one step of decoding, without its two all-reduces


def rollout_seconds(
    config: Config, model: Architecture, workload: Workload, card: hardware.Card, memory: ServerMemory, servers: int
) -> float:
    """A step of decoding reads the weights once, and every running sequence's keys and values."""
    rollout = config.rollout
    tensor = memory.tensor
    prompt, response = workload
    sequences = max(rollout.prompts_per_step * rollout.samples_per_prompt / servers, 1)
    own_tokens = response + prompt / rollout.samples_per_prompt  # a group's prompt is computed and cached once
    running = max(min(sequences, config.server.max_concurrent_requests, memory.cached_tokens / own_tokens), 1)
    latency = len(model.layers) * (LAYER_SECONDS + 2 * hardware.COLLECTIVE_SECONDS * (tensor > 1))
    token_flops = model.forward_flops(tokens=1, attention_pairs=0, scored_rows=1) / tensor

    weights = sequences * response / running * (latency + memory.weights / card.bytes_a_second)
    cache = sequences * response * (prompt + response / 2) * memory.token_bytes / card.bytes_a_second
    products = sequences * own_tokens * token_flops / card.product_flops
    all_reduces = 4 * len(model.layers) * model.hidden_size * value_bytes(config) * (1 - 1 / tensor)  # bytes a token
    products += sequences * own_tokens * all_reduces / hardware.NVLINK_BYTES_A_SECOND
    # The longest response runs on nearly alone, and reads only the weights that it uses. Staleness hides that.
    alone = latency + token_flops / 2 * value_bytes(config) / card.bytes_a_second
    tail = 0 if rollout.max_staleness else max(rollout.max_new_tokens - response, 0) * alone
    return weights + cache + products + tail
