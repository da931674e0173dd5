"""Refuses a setting that would have no effect."""

from collections.abc import Iterator
from operator import attrgetter

from megatron_rl.config.load import Finding
from megatron_rl.config.schema import Config


def unused(config: Config, name: str, keys: str, needs: str, rests_on: str | None = None) -> Iterator[Finding]:
    """For each of this section's keys that is set, although it does nothing without what it `needs`.

    `rests_on` names the keys that decide that, unless `needs` is itself the key.
    """
    section = attrgetter(name)(config)
    rests_on = needs if rests_on is None else rests_on
    for key in keys.split():
        if getattr(section, key) != type(section).model_fields[key].default:
            yield Finding(f"{name}.{key} {rests_on}", f"has no effect without {needs}; remove it or set that")
