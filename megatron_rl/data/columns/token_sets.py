"""The columns that hold a set of token ids at each position, and the checks that they pass wherever they come from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.data.columns.ragged import Column, Ragged
from megatron_rl.data.columns.stored import decode_ragged
from megatron_rl.data.values import LOGPROB_ROUNDING
from megatron_rl.runtime.errors import InputError

# The ids that top-p and top-k kept. The sampler's and the trainer's logprobs are renormalised over them. An empty row
# stands for a token that was sampled from the whole vocabulary.
KEPT = "kept_tokens"
# Beside those, the sampler's logprobs over the whole vocabulary. Only the gap check reads them, and no file has them.
UNTRUNCATED = "untruncated_logprobs"
PROBABILITY_ROUNDING = 0.05  # which leaves room for logprobs that were rounded to bfloat16


class TopTokens(NamedTuple):
    """The names for the tokens that some model finds likeliest at each position, best first."""

    tokens: str
    logprobs: str  # that model's
    scored: str  # the policy's logprobs of them, which are no column: the head computes them


SAMPLER_TOP = TopTokens("sampler_top_tokens", "sampler_top_logprobs", "logprobs_at_sampler_top")
TEACHER_TOP = TopTokens("teacher_top_tokens", "teacher_top_logprobs", "logprobs_at_teacher_top")
TOPS = (SAMPLER_TOP, TEACHER_TOP)
SET_COLUMNS = (KEPT, *(name for top in TOPS for name in (top.tokens, top.logprobs)))


def read_token_sets(
    given: Mapping[str, Any], names: Mapping[str, str], response: np.ndarray, vocab_size: int
) -> dict[str, Ragged]:
    """From the sets of one response, by column and as a user gives them. `names` says what a message calls each."""
    columns = {}
    if KEPT in given:
        kept = decode_ragged(given[KEPT], names[KEPT], len(response), np.int64)
        columns[KEPT] = checked_kept(kept, names[KEPT], response, vocab_size)
    for top in TOPS:
        if (top.tokens in given) != (top.logprobs in given):
            raise InputError(f"{names[top.tokens]} and {names[top.logprobs]} go together; give both")
        if top.tokens not in given:
            continue
        tokens = decode_ragged(given[top.tokens], names[top.tokens], len(response), np.int64)
        logprobs = decode_ragged(given[top.logprobs], names[top.logprobs], len(response), np.float32)
        if not np.array_equal(tokens.lengths, logprobs.lengths):
            raise InputError(f"{names[top.logprobs]} must have one logprob for each id in {names[top.tokens]}")
        columns |= checked_top(top, tokens, logprobs, names, vocab_size)
    if KEPT in columns and SAMPLER_TOP.tokens in columns:
        tokens = columns[SAMPLER_TOP.tokens]
        if not is_kept(tokens, columns[KEPT]).all():
            raise InputError(
                f"{names[SAMPLER_TOP.tokens]} gives a probability to a token that is not in {names[KEPT]}; leave such "
                "tokens out, and renormalise the others' logprobs over the kept ones"
            )
    return columns


def checked_kept(kept: Ragged, name: str, response: np.ndarray, vocab_size: int) -> Ragged:
    kept = _checked_ids(kept, name, vocab_size)
    has_sampled = kept.select(kept.values == response.repeat(kept.lengths)).lengths > 0
    if len(lacking := np.flatnonzero(~has_sampled & (kept.lengths > 0))):
        raise InputError(
            f"{name}[{lacking[0]}] lacks the token that was sampled there, {response[lacking[0]]}; "
            "give each response token the set that it was drawn from"
        )
    return kept


def checked_top(
    top: TopTokens, tokens: Ragged, logprobs: Ragged, names: Mapping[str, str], vocab_size: int
) -> dict[str, Ragged]:
    """Gives both columns best first, without the tokens whose probability is 0."""
    if not (logprobs.values <= LOGPROB_ROUNDING).all():
        raise InputError(f"{names[top.logprobs]} holds NaN or a positive number; give each probability's log")
    is_possible = logprobs.values > -np.inf
    tokens = _checked_ids(tokens.select(is_possible), names[top.tokens], vocab_size)
    logprobs = logprobs.select(is_possible)
    rows = logprobs.row_of_values
    masses = np.bincount(rows, np.exp(logprobs.values), len(logprobs))
    if masses.max() > 1 + PROBABILITY_ROUNDING:
        raise InputError(
            f"{names[top.logprobs]}[{masses.argmax()}] has probabilities that sum to {masses.max():.3g}; "
            "give logprobs, and not logits"
        )
    if ((np.diff(logprobs.values) > 0) & (np.diff(rows) == 0)).any():
        order = np.lexsort((-logprobs.values, rows))
        tokens = Ragged(tokens.values[order], tokens.lengths)
        logprobs = Ragged(logprobs.values[order], logprobs.lengths)
    return {top.tokens: tokens, top.logprobs: logprobs}


def require_one_sampler(columns: Mapping[str, Any], names: Mapping[str, str], response: np.ndarray) -> None:
    """Where the sampled token is among the sampler's top ones, both must give it the same logprob."""
    if SAMPLER_TOP.tokens not in columns or "sampler_logprobs" not in columns:
        return
    tokens = columns[SAMPLER_TOP.tokens]
    is_sampled = tokens.values == response.repeat(tokens.lengths)
    among_top = columns[SAMPLER_TOP.logprobs].values[is_sampled]
    alone = columns["sampler_logprobs"].repeat(tokens.lengths)[is_sampled]
    if not np.allclose(among_top, alone, rtol=0.01, atol=0.02):
        raise InputError(
            f"{names[SAMPLER_TOP.logprobs]} and {names['sampler_logprobs']} give a sampled token different logprobs; "
            "take both from the distribution that was sampled, after temperature, top-p and top-k"
        )


def is_kept(tokens: Ragged, kept: Ragged) -> np.ndarray:
    """For each of the tokens' values."""
    return np.isin(_keys(tokens), _keys(kept)) | (kept.lengths == 0).repeat(tokens.lengths)


def with_kept_everywhere(all_columns: list[dict[str, Column]], rows: list[int]) -> None:
    """Responses that are trained together need the same columns, so any that was not truncated gets empty sets."""
    if any(KEPT in columns for columns in all_columns):
        for columns, count in zip(all_columns, rows):
            columns.setdefault(KEPT, Ragged.of_empty_rows(count))


def _checked_ids(ids: Ragged, name: str, vocab_size: int) -> Ragged:
    if len(outside := ids.values[(ids.values < 0) | (ids.values >= vocab_size)]):
        raise InputError(
            f"{name} holds token id {outside[0]}, outside the model's vocabulary of {vocab_size}; "
            "use ids from this model's tokenizer, and leave out any padding, since lists may differ in length"
        )
    keys = np.sort(_keys(ids))
    if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
        row, token = divmod(int(repeated[0]), 2**32)
        raise InputError(f"{name}[{row}] holds token id {token} twice; give each once, in lists of any length")
    return Ragged(ids.values.astype(np.int32), ids.lengths)


def _keys(ids: Ragged) -> np.ndarray:
    """One number for each pair of a row and an id."""
    return (ids.row_of_values << 32) + ids.values
