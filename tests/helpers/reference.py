"""Tiny models written by transformers, and a single-process trainer on it that shares no code with the product."""

import copy
import functools
import random

import torch
import transformers

SHAPE = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 256,
    "eos_token_id": 258,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
MOE = {
    "model_type": "qwen3_moe",
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE, "num_hidden_layers": 5},
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3-wide": {"model_type": "qwen3", "head_dim": 16, "intermediate_size": 64},  # FP8 needs shards of 16 columns
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 16, "rope_parameters": YARN},
    "qwen3-moe": MOE | {"norm_topk_prob": True},
    "qwen3-moe-unnormalised": MOE | {"norm_topk_prob": False, "tie_word_embeddings": True},
    # Rounding cannot change which experts a token takes, which would swamp a comparison in bfloat16.
    "qwen3-moe-all-experts": MOE | {"norm_topk_prob": True, "num_experts_per_tok": 4},
}


def write_model(folder, family, seed=0):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SHAPE | FAMILIES[family]))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
        parameter.data = parameter.data.bfloat16().float()  # so that both precisions start from the same weights
    model.save_pretrained(folder, max_shard_size="60KB" if family == "qwen2" else "1GB")
    return folder


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def score(model, prompt, response, temperature):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1].float()
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(response)), distribution.entropy()


@functools.cache
def gradient_batch():
    """Groups that share a prompt, a turn that extends another, very uneven lengths, and ids at shard edges."""
    rng = random.Random(0)

    def ids(length):
        return [rng.choice([0, 127, 128, 191, 192, 258, rng.randrange(259), rng.randrange(259)]) for _ in range(length)]

    batch = []
    for prompt_length, lengths in ((17, (1, 2, 30, 9)), (1, (60, 3)), (40, (5, 1, 12)), (6, (7,))):
        prompt = ids(prompt_length)
        batch += [(prompt, ids(length)) for length in lengths]
    batch += [(batch[3][0] + batch[3][1] + ids(4), ids(6)), batch[1]]
    return [(p, r, rng.uniform(-1, 1), [rng.uniform(-7, -5) for _ in r]) for p, r in batch]


@functools.cache
def gradients(folder, dtype=torch.float32, loss_fn="ppo", temperature=0.7, entropy_coef=0.05):
    """Of PPO, or of its unclipped form, with an entropy bonus. Also the loss and the logprobs."""
    model, batch = load(folder, dtype), gradient_batch()
    total, logprobs = 0, []
    for prompt, response, advantage, old in batch:
        new, entropy = score(model, prompt, response, temperature)
        ratio = (new - torch.tensor(old)).exp()
        clipped = ratio.clamp(0.8, 1.2) if loss_fn == "ppo" else ratio
        total += -(torch.minimum(ratio * advantage, clipped * advantage) + entropy_coef * entropy).sum()
        logprobs.append(new.detach())
    loss = total / sum(map(len, logprobs))
    loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters()}, loss.item(), torch.cat(logprobs)


@torch.no_grad()
def rollouts(folder, steps=3, turns=1, noise=0.3, temperature=0.7):
    """Lines of a rollout file. The first group of each step ties."""
    model, rng, lines = load(folder), random.Random(1), []
    torch.manual_seed(1)
    for step in range(1, steps + 1):
        for group in range(4):
            question = [rng.randrange(259) for _ in range(rng.randint(4, 14))]
            for _ in range(3):
                prompt, played = question, []
                for _ in range(rng.randint(1, turns)):
                    response = [rng.randrange(259) for _ in range(rng.choice([1, 2, 7, 15]))]
                    logprobs = score(model, prompt, response, temperature)[0] + noise * torch.randn(len(response))
                    reward = rng.random() if group else 0.1
                    played.append(
                        {"prompt": prompt, "response": response, "logprobs": logprobs.tolist(), "reward": reward}
                    )
                    prompt = [*prompt, *response, 5, 6]
                lines.append({"step": step, "group": f"g{group}", "turns": played})
    return lines


def train(
    folder,
    lines,
    token_loss,
    advantages,
    *,
    parts=2,
    kl=0.0,
    entropy_coef=0.0,
    weights=None,
    divisor=None,
    own_old=True,
):
    """AdamW at rate 0.1 and epsilon 1 on the given formulas. Returns the model and each step's loss and norm."""
    model = load(folder)
    frozen, adam = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.1, (0.9, 0.95), 1.0, 0.0)
    history = []
    for step in sorted({line["step"] for line in lines}):
        rows = []
        with torch.no_grad():
            for group in range(4):
                members = [line["turns"] for line in lines if (line["step"], line["group"]) == (step, f"g{group}")]
                for turns, values in zip(members, advantages([[t["reward"] for t in turns] for turns in members])):
                    sampled = [torch.tensor(turn["logprobs"]) for turn in turns]
                    olds = [score(model, t["prompt"], t["response"], 0.7)[0] for t in turns] if own_old else sampled
                    rhos = [old - logprobs for old, logprobs in zip(olds, sampled)]
                    for turn, old, value, weight in zip(
                        turns, olds, values, weights(rhos) if weights else [1] * len(turns)
                    ):
                        drift = old - score(frozen, turn["prompt"], turn["response"], 0.7)[0]
                        weight = torch.ones_like(old) * weight * turn.get("keep", True)
                        rows.append((group * parts // 4, turn, old, value, weight, drift))
        mean_drift, figures = torch.cat([row[-1] for row in rows]).mean(), []
        for part in range(parts):
            chosen, loss = [row[1:] for row in rows if row[0] == part], 0
            for turn, old, value, weight, drift in chosen:
                new, entropy = score(model, turn["prompt"], turn["response"], 0.7)
                each = weight * token_loss(new, old, value + kl * (mean_drift - drift)) - entropy_coef * entropy * (
                    weight > 0
                )
                loss += each.sum() / (divisor(len(chosen), len(old)) if divisor else sum(len(row[1]) for row in chosen))
            adam.zero_grad()
            loss.backward()
            figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0).item()])
            adam.step()
        history.append(torch.tensor(figures).mean(0).tolist())
    return model, history
