"""The kinds of job, which differ in where their batches come from.

`Config.kind` decides the kind, and nothing else does. Other code asks for one of the facts below, so that a new kind
needs only its key in the schema, its row here and its module in feeds/.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class JobKind:
    name: str  # of its module in feeds/
    key: str | None  # the setting that chooses it
    samples: bool  # whether the job's own servers sample what it trains on
    reads_data_train: bool
    has_sampler: bool  # whether its trajectories were sampled and rewarded, by this job or an earlier one


LIVE = JobKind("live", None, samples=True, reads_data_train=True, has_sampler=True)
SUPERVISED = JobKind("supervised", "data.supervised", samples=False, reads_data_train=True, has_sampler=False)
REPLAY = JobKind("replay", "rollout.replay", samples=False, reads_data_train=False, has_sampler=True)

# A job is live unless it sets the key of one of these.
OTHER_KINDS = (SUPERVISED, REPLAY)
