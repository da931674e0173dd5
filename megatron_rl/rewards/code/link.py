"""Lets tests in one process use the code in another. It runs inside the sandbox, beside harness.py.

Only plain values pass between the two. Any other object stays where it is, and the other side gets a `Proxy` for it,
which equals no plain value. So the code cannot change how a test compares.
"""

from __future__ import annotations

import builtins
import json
import os
from collections import Counter, OrderedDict, deque
from typing import Any

LARGEST_EXACT = 2**63  # Python limits the decimal digits of a larger integer
COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, dict, tuple, set)}
BY_TEXT = {"Decimal": "decimal", "Fraction": "fractions"}
BY_DATE = ("datetime", "date", "time")
# Through these, a generator or an error would lead to the frames of the tests.
PRIVATE = ("_", "gi_", "cr_", "ag_", "f_", "tb_", "co_")


class CodeEnded(BaseException):
    """No `except Exception` in a test may take it for a result."""


class Proxy:
    def __init__(self, peer: Peer, number: int) -> None:
        self.__dict__.update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._peer.ask("call", self, list(arguments), keywords)
        for place, content in changed:  # a function may work in place
            target = arguments[place]
            target.clear()
            target.extend(content) if isinstance(target, list) else target.update(content)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # numpy and copy ask for their protocols
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._peer.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._peer.ask("getitem", self, key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Proxy) and (other is self or self._peer.ask("equals", self, other) is True)

    def __hash__(self) -> int:
        return int(self._peer.ask("hash", self))

    def __bool__(self) -> bool:
        return self._peer.ask("bool", self) is True

    def __len__(self) -> int:
        return int(self._peer.ask("len", self))

    def __str__(self) -> str:
        return str(self._peer.ask("str", self))

    def __iter__(self) -> Any:
        return self._peer.ask("iter", self)

    def __next__(self) -> Any:
        return self._peer.ask("next", self)


class Peer:
    """One side of the link. Either may ask the other while it waits for an answer."""

    def __init__(self, reading: int, writing: int, guards_secrets: bool) -> None:
        self.incoming = os.fdopen(reading, "rb")
        self.outgoing = os.fdopen(writing, "wb")
        self.guards_secrets = guards_secrets
        self.lent: dict[int, Any] = {}
        self.proxies: dict[int, Proxy] = {}
        self.has_ended = False
        self.operations: dict[str, Any] = {
            "call": self.call,
            "getattr": lambda target, name: getattr(target, self.allowed(name)),
            "setattr": lambda target, name, value: setattr(target, self.allowed(name), value),
            "getitem": lambda target, key: target[key],
            "equals": lambda first, second: bool(first == second),
            **{function.__name__: function for function in (hash, bool, len, str, iter, next)},  # type: ignore[attr-defined]
        }

    def allowed(self, name: str) -> str:
        if self.guards_secrets and name.startswith(PRIVATE):
            raise AttributeError(name)
        return name

    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        mutable = {place: self.encode(each) for place, each in enumerate(arguments) if type(each) in (list, dict, set)}
        result = function(*arguments, **keywords)
        return [
            result,
            [[place, arguments[place]] for place in mutable if self.encode(arguments[place]) != mutable[place]],
        ]

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send([operation, *arguments])
        kind, *content = self.answer_until_answered()
        if kind == "returned":
            return content[0]
        error = getattr(builtins, str(content[0]), None)
        # Raised anywhere else, StopIteration would end a test's loop before its checks.
        is_plain = isinstance(error, type) and issubclass(error, Exception) and not issubclass(error, UnicodeError)
        if not error or not is_plain or (issubclass(error, StopIteration) and operation != "next"):
            error = RuntimeError
        raise error(content[1])

    def answer_until_answered(self) -> list[Any]:
        while True:
            message = self.receive()
            if message[0] in ("returned", "raised"):
                return message
            try:
                self.send(["returned", self.operations[message[0]](*message[1:])])
            except Exception as error:
                known = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self.send(["raised", known.__name__, str(error)[:300]])

    def send(self, message: list[Any]) -> None:
        line = json.dumps(self.encode(message)).encode() + b"\n"
        try:
            self.outgoing.write(line)
            self.outgoing.flush()
        except OSError:
            self.has_ended = True
            raise CodeEnded from None

    def receive(self) -> list[Any]:
        try:
            kind, *content = json.loads(self.incoming.readline(), object_hook=self.decode)
            return [kind, *content]
        except Exception:
            self.has_ended = True
            raise CodeEnded from None

    def encode(self, value: Any) -> Any:
        """As JSON, in which an object stands for whatever JSON lacks. A subclass loses its own methods."""
        kind = type(value)
        if value is None or isinstance(value, (bool, float, str)):
            return value
        if isinstance(value, int):
            return value if -LARGEST_EXACT < value < LARGEST_EXACT else {"int": hex(value)}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if kind is Proxy:
            return {"yours": value._number}
        for name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                return {name: [self.encode(item) for item in value]}  # type: ignore[attr-defined]
        for name, mapping in MAPPINGS.items():
            if isinstance(value, mapping):
                return {name: [self.encode(list(pair)) for pair in value.items()]}  # type: ignore[attr-defined]
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": value.hex()}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if kind in (range, slice):
            return {kind.__name__: self.encode([value.start, value.stop, value.step])}
        if BY_TEXT.get(kind.__name__) == kind.__module__:
            return {kind.__name__: str(value)}
        if kind.__module__ == "datetime" and kind.__name__ in BY_DATE:
            return {kind.__name__: value.isoformat()}
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return {"array": self.encode(value.tolist())} if value.shape else self.encode(value.tolist())
        if any(value is plain for plain in TYPES.values()):  # as in f(items, int)
            return {"type": next(name for name, plain in TYPES.items() if value is plain)}
        self.lent[id(value)] = value
        return {"mine": id(value)}

    def decode(self, tagged: dict[str, Any]) -> Any:
        ((name, content),) = tagged.items()
        if name == "mine":
            return self.proxies.setdefault(content, Proxy(self, content))
        if name == "yours":
            return self.lent[content]
        if name in COLLECTIONS:
            return COLLECTIONS[name](content)
        if name in MAPPINGS:
            return MAPPINGS[name](dict(content))
        if name in ("complex", "range", "slice"):
            return getattr(builtins, name)(*content)
        if name in BY_TEXT:
            return getattr(__import__(BY_TEXT[name]), name)(content)
        if name in BY_DATE:
            return getattr(__import__("datetime"), name).fromisoformat(content)
        if name == "array":
            return __import__("numpy").array(content)
        if name == "type":
            return TYPES[content]
        return int(content, 16) if name == "int" else bytes.fromhex(content)
