"""Keeps secrets out of run folders, and places out of reports."""

import os
import re
import socket
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(api|admin|access|secret|private|auth|license)[-_]?key|secret|passw(or)?d|credential|authorization|cookie"
    r"|(?<!prompt)(?<!answer)(?<!reward)(?<!tools)(?<!tie)(?<!right)[-_]keys?$"
    r"|(^|[-_])(pw|pwd|pass|passphrase|passcode|pat|creds?|jwt|dsn|auth|login|signature)$"
    r"|^(key|auth|bearer)$|(^|[-_])(?<!stop.)(?<!eos.)(?<!pad.)(?<!bos.)token$|(auth|access|api)token$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"\b(sk-|hf_|ghp_|gho_|github_pat_|xox[abp]-|AKIA)[\w-]{12,}|(?<=Bearer )\S+|(?<=: Basic )\S+|(?<=://)[^/\s]+(?=@)"
)
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,64})=([^\s&\"']+)")
_URL_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")
_NAMES_A_THING = re.compile(r"(model|name|path|file|dir|folder|url|backend|entry_point|reward_key)s?$", re.IGNORECASE)
# A plain word, a sentence, a URL, a path or an import path.
_HARMLESS = re.compile(r"[A-Z]?[a-z_]{1,20}|.*\s.*|\w+://.*|[.~]*/.*|[\w./-]+\.[a-z]{1,7}(:\w+)?", re.DOTALL)
_RANDOM_WORD = re.compile(r"(?<![a-zA-Z\d])(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{12,}")
SHORTEST_SECRET = 7


def config_without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of users' own code may hold a secret under any name."""
    cleaned = without_secrets(config)
    data = cleaned.get("data") if isinstance(cleaned.get("data"), dict) else {}
    given = [data.get("train"), data.get("eval")]
    sources = [source for entries in given for source in (entries if isinstance(entries, list) else [entries])]
    for section in (cleaned.get("reward"), cleaned.get("environment"), cleaned.get("algorithm"), *sources):
        for key in ("args", "group_args", "reward_args", "advantage_config"):
            if isinstance(section, dict) and key in section:
                section[key] = _without_odd_texts(section[key])
    return cleaned


def _without_odd_texts(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_odd_texts(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_odd_texts(item, name) for item in value]
    could_be_secret = isinstance(value, str) and len(value) >= SHORTEST_SECRET and not _HARMLESS.fullmatch(value)
    if could_be_secret and not _NAMES_A_THING.search(name):
        return HIDDEN
    may_embed_one = isinstance(value, str) and ("://" in value or " " in value)  # a webhook's URL, or a header
    return _RANDOM_WORD.sub(HIDDEN, value) if may_embed_one else value


def without_secrets(value: Any) -> Any:
    """Hides values by the name of their key, flag or variable, and by the look of well-known tokens."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if item is not None and _SECRET_NAME.search(str(key)) else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        flags = [
            isinstance(item, str) and re.fullmatch(r"-[\w-]+", item) and _SECRET_NAME.search(item) for item in value
        ]
        return [HIDDEN if after_flag else without_secrets(item) for item, after_flag in zip(value, [False, *flags])]
    if not isinstance(value, str):
        return value
    text = _ASSIGNMENT.sub(lambda match: f"{match[1]}={HIDDEN}" if _SECRET_NAME.search(match[1]) else match[0], value)
    return _SECRET_TEXT.sub(HIDDEN, text)


def strike_secrets(text: str, settings: Any) -> str:
    """For an error message, which may quote a secret from `settings` or the environment without its name."""
    return secret_striker(settings)(text)


def secret_striker(settings: Any) -> Callable[[str], str]:
    """The same for many texts, for which it finds the secrets once."""
    secrets = _hidden_values(settings, _without_odd_texts(without_secrets(settings)))
    secrets += [value for name, value in os.environ.items() if _is_secret_variable(name, value)]
    secrets += _URL_PASSWORD.findall(f"{settings} {' '.join(os.environ.values())}")
    secrets += _RANDOM_WORD.findall(str(settings))
    longest_first = sorted(secrets, key=len, reverse=True)
    spellings = [own for secret in longest_first for own in (secret, repr(secret)[1:-1], quote(secret, safe=""))]

    def strike(text: str) -> str:
        for spelling in spellings:
            text = text.replace(spelling, HIDDEN)
        return without_secrets(text)

    return strike


def _is_secret_variable(name: str, value: str) -> bool:
    if value.startswith("/") or len(value) < SHORTEST_SECRET:  # a path, such as PWD's
        return False
    looks_random = re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=.-]{16,}", value) and "HOST" not in name
    return bool(_SECRET_NAME.search(name) or looks_random)


def _hidden_values(value: Any, cleaned: Any) -> list[str]:
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        return [
            found for key in keys for found in _hidden_values(value[key], HIDDEN if cleaned == HIDDEN else cleaned[key])
        ]
    return [value] if cleaned == HIDDEN and isinstance(value, str) and len(value) >= 4 else []


_PLACE_KEYS = (
    "rollout.servers",
    "sync.address",
    "algorithm.distillation.teacher",
    "environment.host",
    "server.command",
    "tracking.wandb_project",
)
_URL = re.compile(r"\b([a-z][a-z0-9+]{1,15}://)[^\s'\"<>,\]]+", re.IGNORECASE)
_HOME = re.compile(r"(?:/home|/Users|[A-Z]:\\Users)[/\\][^/\\\s'\"]+|/root\b")
_PATH = re.compile(r"(?<![\w.)\]<:/])(?:~?/(?:[\w.@+-]+/)+)(?=[\w.@+-])")
_HOST = re.compile(
    r"\b\d{1,3}(\.\d{1,3}){3}\b|\b[a-z][\w-]{0,62}(\.[\w-]{1,63}){0,8}:\d{4,5}\b"
    r"|\b([\w-]{1,63}\.){1,8}(com|org|net|edu|gov|io|ai|internal|local|lan|corp|cluster)\b",
    re.IGNORECASE,
)


def without_places(text: str, hosts: Iterable[str] = ()) -> str:
    """For text that will be published: no secret, host or folder. A path keeps its last name."""
    text = _URL.sub(rf"\1{HIDDEN}", without_secrets(text))
    text = _HOST.sub(HIDDEN, _PATH.sub("…/", _HOME.sub("~", text)))
    for host in sorted({socket.gethostname(), *hosts} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(host)}(?![a-zA-Z0-9])", HIDDEN, text)
    return text


def public_setting(key: str, value: Any) -> Any:
    """A config value under its dotted key, before `without_places`."""
    name = key.rpartition(".")[2]
    if value and (key in _PLACE_KEYS or re.search("host|addr|endpoint", name, re.IGNORECASE)):
        return HIDDEN
    value = without_secrets({name: value})[name]
    return (
        _without_odd_texts(value, name)
        if key.startswith(("reward.args.", "reward.group_args.", "environment.args."))
        else value
    )
