"""Keeps secrets out of run folders, and places out of reports."""

import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(api|admin|access|secret|private|auth|license)[-_]?key|secret|passw(or)?d|credential|authorization|cookie"
    r"|^(key|auth|bearer)$|(^|[-_])(?<!stop.)(?<!eos.)(?<!pad.)(?<!bos.)token$|(auth|access|api)token$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"\b(sk-|hf_|ghp_|gho_|github_pat_|xox[abp]-|AKIA)[\w-]{12,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+(?=@)"
)
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,64})=([^\s&\"']+)")


def without_secrets(value: Any) -> Any:
    """Hides values by the name of their key, flag or variable, and by the look of well-known tokens."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if item is not None and _SECRET_NAME.search(str(key)) else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        flags = [isinstance(item, str) and re.fullmatch(r"-[\w-]+", item) and _SECRET_NAME.search(item) for item in value]
        return [HIDDEN if after_flag else without_secrets(item) for item, after_flag in zip(value, [False, *flags])]
    if not isinstance(value, str):
        return value
    text = _ASSIGNMENT.sub(lambda match: f"{match[1]}={HIDDEN}" if _SECRET_NAME.search(match[1]) else match[0], value)
    return _SECRET_TEXT.sub(HIDDEN, text)


def secrets_in(value: Any, cleaned: Any = None) -> list[str]:
    """The strings that `without_secrets` hides whole, so that they can be struck from error messages too."""
    cleaned = without_secrets(value) if cleaned is None else cleaned
    if cleaned == HIDDEN:
        return [value] if isinstance(value, str) and len(value) >= 4 else []
    if isinstance(value, dict):
        return [secret for key in value for secret in secrets_in(value[key], cleaned[key])]
    return [s for pair in zip(value, cleaned) for s in secrets_in(*pair)] if isinstance(value, list) else []
