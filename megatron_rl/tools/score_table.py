"""The table that `megatron-rl eval` prints."""

import re

_SOURCE = re.compile(r"eval/(.+)/prompts")
_RATE = re.compile(r"eval/(?:.+/)?(pass|maj)@(\d+)")


def as_table(metrics: dict[str, float]) -> str:
    """A row for each source, and one for all unless that would repeat it."""
    sources = [match[1] for match in map(_SOURCE.fullmatch, metrics) if match]
    prefixes = [(source, f"eval/{source}") for source in sources]
    if len(sources) != 1:
        prefixes.append(("all", "eval"))
    found = {(match[1], int(match[2])) for match in map(_RATE.fullmatch, metrics) if match}
    rates = [f"{kind}@{k}" for kind, k in sorted(found, key=lambda rate: (rate[0] == "maj", rate[1]))]
    lost = [kind for kind in ("skipped", "overlong") if metrics.get(f"eval/{kind}_episodes")]
    rows = [["source", "prompts", "episodes", "failed", *lost, "reward", "± s.e.", *rates, "tokens", "cut off"]]
    counts = ["prompts", "episodes", *(f"{kind}_episodes" for kind in ("failed", *lost))]
    columns = [(name, ".0f") for name in counts]
    columns += [(name, ".3f") for name in ("reward", "reward_stderr", *rates)]
    columns += [("response_tokens_mean", ".1f"), ("truncated_fraction", ".0%")]
    for source, prefix in prefixes:
        values = [(metrics.get(f"{prefix}/{name}"), form) for name, form in columns]
        rows.append([source, *("" if value is None else format(value, form) for value, form in values)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
