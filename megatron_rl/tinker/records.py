"""What samplers record for `stable_reinforce`, which a datum finds again through its provenance."""

from typing import Any, NamedTuple

import numpy as np

from megatron_rl.data.columns.ragged import Ragged, join_rows
from megatron_rl.data.columns.token_sets import SAMPLER_TOP
from megatron_rl.data.sequence import Sequence
from megatron_rl.runtime.errors import InputError, excerpt

OVERHEAD_BYTES = 1024  # of a record's Python objects


class Record(NamedTuple):
    session: str
    tokens: np.ndarray
    logprobs: np.ndarray
    top_tokens: Ragged
    top_logprobs: Ragged

    @property
    def nbytes(self) -> int:
        return OVERHEAD_BYTES + 16 * len(self.tokens) + 8 * len(self.top_tokens.values)


class Records:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.nbytes = 0
        self.by_sequence: dict[str, Record] = {}  # the oldest first

    def add(self, sequence_id: str, record: Record) -> None:
        self._drop(sequence_id)
        self.by_sequence[sequence_id] = record
        self.nbytes += record.nbytes
        while self.nbytes > self.most_bytes:
            self._drop(next(iter(self.by_sequence)))

    def drop_those_of(self, session: str) -> None:
        for name in [name for name, record in self.by_sequence.items() if record.session == session]:
            self._drop(name)

    def add_columns(self, sequence: Sequence, spans: Any) -> None:
        """`spans` say where each run of the targets comes from."""
        runs = [span.sampled_tokens if span.HasField("sampled_tokens") else span.prompt_tokens for span in spans]
        if sum(run.length for run in runs) != sequence.target_count or any(run.length < 0 for run in runs):
            raise InputError("stable_reinforce needs the provenance of every target; see Datum.with_provenance")
        logprobs = np.zeros(sequence.target_count, np.float32)
        tops = []
        start = 0
        for span, run in zip(spans, runs):
            here = slice(start, start + run.length)
            start += run.length
            if not sequence["loss_mask"][here].any():
                no_ids = Ragged.of_empty_rows(run.length)
                tops.append((no_ids, Ragged(np.empty(0, np.float32), no_ids.lengths)))
                continue
            if not span.HasField("sampled_tokens"):
                raise InputError("stable_reinforce takes an advantage other than 0 only at sampled tokens")
            record = self._find(run.sequence_id)
            there = slice(run.offset, run.offset + run.length)
            if run.offset < 0 or not np.array_equal(record.tokens[there], sequence.targets[here]):
                raise InputError(
                    f"its targets are not the tokens of the sequence {excerpt(run.sequence_id)} that it names"
                )
            logprobs[here] = record.logprobs[there]
            tops.append((record.top_tokens[there], record.top_logprobs[there]))
        sequence["sampler_logprobs"] = logprobs
        sequence[SAMPLER_TOP.tokens] = join_rows(tokens for tokens, _ in tops)
        sequence[SAMPLER_TOP.logprobs] = join_rows(values for _, values in tops)

    def _find(self, sequence_id: str) -> Record:
        if record := self.by_sequence.get(sequence_id):
            return record
        raise InputError(
            f"nothing is recorded of the sequence {excerpt(sequence_id)}. Sample with record_stability_info=True, a "
            "temperature above 0, and no top_p or top_k. Records end with their session, and beyond tinker.records_mib"
        )

    def _drop(self, sequence_id: str) -> None:
        if record := self.by_sequence.pop(sequence_id, None):
            self.nbytes -= record.nbytes
