"""The kinds of job, which differ in where their batches come from.

`Config.kind` decides the kind, and nothing else does. Other code asks for one of the facts below, so that a new kind
needs only its key in the schema, its row here and its module in feeds/.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class JobKind:
    name: str  # of its module in feeds/
    key: str  # the setting that chooses it, which is empty or false by default
    reads: str  # "data.train" if the job loads those rows, or else what a message calls its input
    samples: bool  # whether the job's own servers sample what it trains on
    has_sampler: bool  # whether its trajectories were sampled and rewarded, by this job or an earlier one

    @property
    def reads_data_train(self) -> bool:
        return self.reads == "data.train"


LIVE = JobKind("live", "", "data.train", samples=True, has_sampler=True)
SUPERVISED = JobKind("supervised", "data.supervised", "data.train", samples=False, has_sampler=False)
REPLAY = JobKind("replay", "rollout.replay", "a file", samples=False, has_sampler=True)
TINKER = JobKind("tinker", "tinker.enabled", "its clients' requests", samples=True, has_sampler=True)

# A job is live unless it sets the key of one of these.
OTHER_KINDS = (SUPERVISED, REPLAY, TINKER)
# Where one of these keys was refused, the kind is unknown, and so is whatever follows from it.
KIND_KEYS = " ".join(kind.key for kind in OTHER_KINDS)
