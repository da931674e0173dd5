"""Keeps secrets out of all output, and places out of reports.

Text reaches a terminal through `errors.printable`, and a file through `files.json_lines` or a `StruckLog`.
Those call `without_known_secrets`, and so does whatever shortens a text, since part of a secret is not recognised.
"""

import functools
import json
import os
import re
import socket
from collections import deque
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
    r"\b(sk-|ghp_|gho_|github_pat_|xox[abp]-|AKIA)[\w-]{12,}|\bhf_[a-zA-Z\d]{12,}"
    r"|(?<=Bearer )[^\s{<$]\S*|(?<=: Basic )\S+|(?<=://)[^/\s]+(?=@)"
)
_FLAG = re.compile(r"-[\w-]+")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,64})=([^\s&\"']+)")
_URL_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]{7,})@")
_NAMES_A_THING = re.compile(r"(model|name|path|file|dir|folder|url|backend|entry_point|reward_key)s?$", re.IGNORECASE)
# A plain word, a sentence, a URL, a path or an import path.
_HARMLESS = re.compile(r"[A-Z]?[a-z_]{1,20}|.*\s.*|\w+://.*|[.~]*/.*|[\w./-]+\.[a-z]{1,7}(:\w+)?", re.DOTALL)
_RANDOM_WORD = re.compile(r"(?<![a-zA-Z\d])(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{12,}")
_LOOKS_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[^\s()<>\[\]{}\\]{7,}")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,12}\W?")  # as in "Bearer bonds"
_SURELY_SECRET = re.compile(r"pass|pw|secret|api|token|auth", re.IGNORECASE)
_PLAIN_VARIABLE = re.compile(r"HOST|VERSION|^(SLURM|NV|CUDA|TORCHELASTIC)_")
SHORTEST_SECRET = 7
_configs: deque[dict[str, Any]] = deque(maxlen=8)  # a job reads one, and a library's user may read many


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
    """For settings. Hides values by the name of their key, flag or variable, and by the look of well-known tokens."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if item is not None and _SECRET_NAME.search(str(key)) else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        flags = [isinstance(item, str) and _FLAG.fullmatch(item) and _SECRET_NAME.search(item) for item in value]
        return [HIDDEN if after_flag else without_secrets(item) for item, after_flag in zip(value, [False, *flags])]
    if not isinstance(value, str):
        return value
    text = _ASSIGNMENT.sub(lambda match: f"{match[1]}={HIDDEN}" if _SECRET_NAME.search(match[1]) else match[0], value)
    return _SECRET_TEXT.sub(HIDDEN, text)


def remember_secrets(config: dict[str, Any]) -> None:
    """From now on this process strikes the config's secrets from its output, as it does the environment's."""
    _configs.append(config)
    _striker.cache_clear()


def without_known_secrets[T](value: T) -> T:
    """For all text that leaves the process, which may quote a secret without its name. Other text stays as it is."""
    return _with_texts(value, _striker(tuple(os.environ.items())))


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@functools.lru_cache(maxsize=1)  # by the environment, to which a user's code may add as it is imported
def _striker(variables: tuple[tuple[str, str], ...]) -> Callable[[str], str]:
    cleaned = [config_without_secrets(config) for config in _configs]
    secrets = _secret_values(list(_configs), cleaned)
    for name, value in variables:
        if _is_secret_variable(name, value, str(cleaned)):
            secrets.append(value)
        if value in secrets or "HEADER" in name:  # a list of keys, JSON, or the lines of a private key
            secrets += [piece for piece in re.split(r"[\s,;\"']+", value) if _RANDOM_WORD.search(piece)]
    secrets += _URL_PASSWORD.findall(f"{list(_configs)} {' '.join(value for _, value in variables)}")
    longest_first = sorted(set(secrets), key=len, reverse=True)
    spellings = dict.fromkeys(spelling for secret in longest_first for spelling in _spellings(secret))

    def strike(text: str) -> str:
        for spelling in spellings:
            text = text.replace(spelling, HIDDEN)
        if "=" in text:
            text = _ASSIGNMENT.sub(_strike_assignment, text)
        return _SECRET_TEXT.sub(lambda match: match[0] if _PLAIN_WORD.fullmatch(match[0]) else HIDDEN, text)

    return strike


def _spellings(secret: str) -> tuple[str, ...]:
    """As it is, and inside a repr, JSON or a URL."""
    return secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="")


def _strike_assignment(match: re.Match[str]) -> str:
    """Code in a response, such as `key=len`, holds no secret."""
    name, value = match.groups()
    is_a_password = "passw" in name.lower() and value.isalnum() and "passw" not in value.lower()
    is_secret = _SECRET_NAME.search(name) and (_LOOKS_LIKE_A_KEY.fullmatch(value) or is_a_password)
    return f"{name}={HIDDEN}" if is_secret else match[0]


def _is_secret_variable(name: str, value: str, public: str) -> bool:
    """`public` is the text of the configs, which may take a run's name or a model's from a variable."""
    if len(value) < SHORTEST_SECRET or (value.startswith("/") and os.path.exists(value)):
        return False
    is_known = _NAMES_A_THING.search(name) or _PLAIN_VARIABLE.search(name) or value in public or value[0] == "/"
    is_named = _SECRET_NAME.search(name) and name not in ("PWD", "OLDPWD")
    return bool(is_named or (_LOOKS_LIKE_A_KEY.fullmatch(value) and len(value) >= 16 and not is_known))


def _secret_values(value: Any, cleaned: Any, name: str = "") -> list[str]:
    """Those that `cleaned` hides. It also hides tags and columns' names, which must stay in a response."""
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        names = {key: str(key) if isinstance(value, dict) else name for key in keys}
        parts = {key: HIDDEN if cleaned == HIDDEN else cleaned[key] for key in keys}
        return [found for key in keys for found in _secret_values(value[key], parts[key], names[key])]
    if not isinstance(value, str) or value == cleaned:
        return []
    if cleaned != HIDDEN:  # a URL or a header with a secret in it
        return [word for word in re.findall(r"[\w+.~-]{7,}", value) if word not in cleaned]
    is_named = _SECRET_NAME.search(name) and (_SURELY_SECRET.search(name) or not _HARMLESS.fullmatch(value))
    is_mixed = _LOOKS_LIKE_A_KEY.fullmatch(value) and not value.islower()  # unlike gpt-4o-mini
    looks_it = is_mixed or _RANDOM_WORD.search(value) or re.fullmatch(r"[a-zA-Z]{16,}", value)
    return [value] if len(value) >= SHORTEST_SECRET and (is_named or looks_it) else []


_PLACE_KEYS = (
    "rollout.servers",
    "rollout.worker_hosts",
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


def without_addresses[T](value: T) -> T:
    """No URL, host or folder is left in any text. A path keeps its last name."""

    def clean(text: str) -> str:
        text = _URL.sub(rf"\1{HIDDEN}", text)
        return _HOST.sub(HIDDEN, _PATH.sub("…/", _HOME.sub("~", text)))

    return _with_texts(value, clean)


def without_places(text: str, hosts: Iterable[str] = ()) -> str:
    """For text that will be published."""
    text = without_addresses(without_secrets(without_known_secrets(text)))
    for host in sorted({socket.gethostname(), *hosts} - {""}, key=len, reverse=True):
        text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(host)}(?![a-zA-Z0-9])", HIDDEN, text)
    return text


def public_setting(key: str, value: Any) -> Any:
    """A config value under its dotted key, before `without_places`."""
    name = key.rpartition(".")[2]
    if value and (
        key in _PLACE_KEYS
        or key.startswith("algorithm.distillation.by_source")
        or re.search("host|addr|endpoint", name, re.IGNORECASE)
    ):
        return HIDDEN
    value = without_secrets({name: value})[name]
    is_an_argument = key.startswith(("reward.args.", "reward.group_args.", "environment.args."))
    return _without_odd_texts(value, name) if is_an_argument else value
