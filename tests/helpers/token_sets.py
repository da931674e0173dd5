"""Rollouts with token sets, and their objectives on whole distributions. It shares no code with the product."""

import torch

from tests.helpers import reference

TOP = 6
TEACHER_TOP = 5


def distribution(model, turn, temperature=0.7):
    """[response tokens, vocabulary]"""
    logits = model(torch.tensor([turn["prompt"] + turn["response"]])).logits[0, len(turn["prompt"]) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def truncated(logprobs, kept):
    if not kept:
        return logprobs
    stays = torch.tensor([[token in row for token in range(logprobs.shape[1])] for row in map(set, kept)])
    return logprobs.where(stays, -torch.inf).log_softmax(-1)


def of_the_response(logprobs, turn):
    return logprobs[range(len(logprobs)), turn["response"]]


@torch.no_grad()
def rollouts_with_sets(folder, steps=1):
    """Most turns were truncated, some to fewer tokens than TOP. The other top logprobs are then minus infinity."""
    model, lines = reference.load(folder), reference.rollouts(folder, steps, turns=3)
    for number, turn in enumerate(turn for line in lines for turn in line["turns"]):
        whole = distribution(model, turn)
        sampler = (whole + 0.6 * torch.randn_like(whole)).log_softmax(-1)
        if number % 4:
            likely = sampler.topk(50).indices.tolist()
            turn["kept_tokens"] = [list({token, *row[: token % 7 * 8]}) for token, row in zip(turn["response"], likely)]
        sampler = truncated(sampler, turn.get("kept_tokens"))
        top, teacher = sampler.topk(TOP), (whole + torch.randn_like(whole)).log_softmax(-1).topk(TEACHER_TOP)
        turn["logprobs"] = of_the_response(sampler, turn).tolist()
        turn |= {"top_tokens": top.indices.tolist(), "top_logprobs": top.values.tolist()}
        turn |= {"teacher_top_tokens": teacher.indices.tolist(), "teacher_top_logprobs": teacher.values.tolist()}
    return lines


def dppo(logprobs, turn, advantage, delta=0.01):
    p, q = of_the_response(logprobs, turn).exp(), torch.tensor(turn["logprobs"]).exp()
    return -advantage * p / q * (torch.as_tensor(advantage).sign() * (p - q) <= delta)


def score_centering(logprobs, turn, advantage, top_tokens=4):
    losses = []
    for row, token, sampled, ids, values in zip(
        logprobs, turn["response"], turn["logprobs"], turn["top_tokens"], turn["top_logprobs"]
    ):
        q = {id_: torch.tensor(value).exp() for id_, value in zip(ids[:top_tokens], values) if value > -torch.inf}
        p = {id_: row[id_].detach().exp() for id_ in q}
        ratio = (row[token].detach() - sampled).exp()
        has_tail = int(row.isfinite().sum()) > len(q)
        tail = (1 - sum(p.values())) / (1 - sum(q.values())) if has_tail else 1
        centre = sum(p[v] * (float(0.5 <= p[v] / q[v] <= 5) - float(0.5 <= tail <= 5)) * row[v] for v in q)
        losses.append(ratio * (0.5 <= ratio <= 5) * row[token] - centre)
    return -advantage * torch.stack(losses)


def teacher_divergence(logprobs, turn):
    teacher = torch.tensor(turn["teacher_top_logprobs"])
    return (teacher.exp() * (teacher - logprobs.gather(1, torch.tensor(turn["teacher_top_tokens"])))).sum(1)


def reverse_divergence(logprobs_at_teacher_top, teacher_top_logprobs, teacher_top_tokens):
    """A user's loss."""
    p, teacher = logprobs_at_teacher_top.exp(), teacher_top_logprobs.exp()
    losses = (p * (logprobs_at_teacher_top - teacher_top_logprobs) - p + teacher).sum(1)
    return losses, {"ids": (teacher_top_tokens >= 0).sum(1)}
