"""Applies `model.overrides` to a model's config.json, without touching the model's own folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

from megatron_rl.models.architecture import Architecture
from megatron_rl.models.families import parse_architecture, read_config
from megatron_rl.runtime.errors import InputError, suggestion
from megatron_rl.runtime.files import folder_made_once

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Rope settings in either spelling go where the file keeps its own. Beside them they would hide its rope_theta."""
    keeps_theta_inside = bool(config.get("rope_parameters")) and not config.get("rope_scaling")
    spelling = "rope_parameters" if keeps_theta_inside else "rope_scaling"
    result = dict(config)
    for key, value in overrides.items():
        if key in _ROPE_SPELLINGS:
            result[spelling] = _with_rope_settings(result.get(spelling) or {}, key, value)
        else:
            result[key] = value
    # transformers 5 prefers the theta among the rope settings, and transformers 4 the one outside, so they must agree.
    rope = result.get(spelling) or {}
    if "rope_theta" in overrides and "rope_theta" in rope:
        result[spelling] = rope | {"rope_theta": overrides["rope_theta"]}
    elif "rope_theta" in rope and overrides.keys() & set(_ROPE_SPELLINGS):
        result["rope_theta"] = rope["rope_theta"]
    return result


def overridden_architecture(config: dict[str, Any], overrides: dict[str, Any]) -> Architecture:
    """Refuses an override that is neither in the file nor changes the model, as a misspelt one is."""
    model = parse_architecture(overridden(config, overrides))
    for key in [key for key in overrides if key not in (*config, *_ROPE_SPELLINGS, "rope_theta")]:
        others = {name: value for name, value in overrides.items() if name != key}
        try:
            is_idle = parse_architecture(overridden(config, others)) == model
        except InputError:  # the model cannot do without it
            is_idle = False
        if is_idle:
            raise InputError(f"{key} is not in the model's config.json and changes nothing{suggestion(key, config)}")
    return model


def folder_with_overrides(source: Path, overrides: dict[str, Any], run_folder: Path) -> Path:
    """A model folder with a config.json of its own and links to all else, which any program can load.

    Without overrides it is `source` itself. Any number of ranks and nodes may call this at once.
    """
    if not overrides:
        return source
    text = json.dumps(overridden(read_config(source), overrides), indent=2) + "\n"
    files = sorted(file for file in source.iterdir() if file.name != "config.json")

    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(text)
        for file in files:
            (folder / file.name).symlink_to(file)

    digest = hashlib.sha256(repr((text, files)).encode()).hexdigest()[:8]
    return folder_made_once(run_folder.resolve() / "models" / digest, write)


def _with_rope_settings(old: dict[str, Any], key: str, new: Any) -> dict[str, Any] | None:
    """Settings that name a type replace the old ones, all but theta. Any others change single keys."""
    if not isinstance(new, dict | None):
        raise InputError(f"{key} must be a mapping or null, not {new!r}")
    if new is not None and not new.keys() & {"rope_type", "type"}:
        if new.keys() - {"rope_theta"} and old.get("rope_type", old.get("type", "default")) == "default":
            raise InputError(f"{key} needs a rope_type, such as yarn, since the model scales nothing yet")
        return old | new
    theta = {"rope_theta": old["rope_theta"]} if "rope_theta" in old else {}
    if new is None:
        return theta | {"rope_type": "default"} if theta else None
    return theta | new
