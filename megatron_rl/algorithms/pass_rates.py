"""How often one of several samples of a prompt is right, and how often their majority is."""

import math
from collections import defaultdict
from statistics import fmean, stdev


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    """The powers of two, and all samples."""
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def majority_is_right(answers: list[str], right: list[bool], unscored: int = 0) -> float:
    """An empty answer has no vote. Answers with equally many votes share the result, as if one were drawn by lot.

    The `unscored` samples vote for the most frequent wrong answer, so that losing them never raises the result.
    """
    votes: dict[str, list[bool]] = defaultdict(list)
    for answer, is_right in zip(answers, right):
        if answer:
            votes[answer].append(is_right)
    wrong = [answer for answer, verdicts in votes.items() if not any(verdicts)]
    if unscored:
        votes[max(wrong, key=lambda answer: len(votes[answer]), default="")] += [False] * unscored
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(verdicts) for verdicts in votes.values() if len(verdicts) == most] or [0])


def standard_error(values: list[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
