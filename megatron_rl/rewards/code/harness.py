"""Runs the code under test inside the sandbox: as a program, as one call, or beside tests that are Python.

A program's output and a call's result are compared outside the sandbox. Tests in Python run in a process of their own.
The code's process is forked before they are read, and can neither read their memory nor write to their output.

The sandbox's Python may be as old as 3.8 and lacks our package. This starts for every test, so it imports little.
"""

from __future__ import annotations

import builtins
import os
import resource
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from megatron_rl.rewards.code.link import Peer

PR_SET_DUMPABLE = 4
RECURSION_LIMIT = 100_000
STACK_BYTES = 2**28
# What LeetCode gives a solution without an import.
PRELUDE = """
import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *; from collections import *; from functools import *; from heapq import *; from itertools import *
from copy import *; from math import *; from operator import *; from string import *; from typing import *
from collections import *; from builtins import abs, pow
"""


def loaded(path: str, name: str, prelude: str = "") -> dict[str, Any]:
    """Runs the code as a module of that name, with room for the deep recursion that contests need."""
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES if hard < 0 else min(STACK_BYTES, hard), hard))
    sys.setrecursionlimit(RECURSION_LIMIT)
    if (3, 12) <= sys.version_info < (3, 14):  # whose `lru_cache` in C stops at a depth of a few hundred
        sys.modules["_functools"] = None  # type: ignore[assignment]
        sys.modules.pop("functools", None)
    getattr(sys, "set_int_max_str_digits", int)(0)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    sys.argv[:] = [path]
    exec(prelude, vars(module))
    exec(code, vars(module))
    return vars(module)


def silence_the_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)


def serve_the_code(path: str, peer: Peer) -> None:
    def load() -> dict[str, Any]:
        """The names that the code defines. They are sent when a test asks for them."""
        names = loaded(path, "solution")
        peer.operations["name"] = names.__getitem__
        return dict.fromkeys(names)

    peer.operations["load"] = load
    peer.answer_until_answered()


def names_in(code: CodeType) -> set[str]:
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, type(code))]
    return set(code.co_names).union(*inner)


def missing(*_: Any, **__: Any) -> None:
    raise NameError("the code does not define what is tested")


def tests_namespace(peer: Peer, suite: dict[str, Any], scripts: list[CodeType]) -> dict[str, Any]:
    """A helper from the prompt, a built-in or a module is the tests' own, unless it is what they test."""
    namespace: dict[str, Any] = {"__name__": "tests"}
    exec(compile(suite["opening"], "prompt", "exec", dont_inherit=True), namespace)
    defined = peer.ask("load")
    for name in set().union(*map(names_in, scripts)):
        if name in suite["under_test"]:
            namespace[name] = missing
        elif name in namespace or hasattr(builtins, name):
            continue
        elif name in suite["modules"]:
            try:  # noqa: SIM105
                namespace[name] = __import__(name)
            except ImportError:
                pass
            continue
        if name in defined:
            namespace[name] = peer.ask("name", name)
    return namespace


def failure_of(error: BaseException, peer: Peer) -> list[str]:
    if peer.has_ended:
        return ["exited", "the code ended before its tests did"]
    text = error.args[0] if error.args and type(error.args[0]) is str else ""  # printing a proxy would ask the code
    return [type(error).__name__, text[:300]]


def run_scripts(path: str) -> None:
    """Prints a line of JSON for each test: null, or how it has failed."""
    import ctypes
    import json

    link: dict[str, Any] = {"__name__": "link"}
    with open("link.py") as file:
        exec(file.read(), link)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
    from_tests, to_code = os.pipe()
    from_code, to_tests = os.pipe()
    is_the_code = not os.fork()
    for descriptor in (to_code, from_code) if is_the_code else (from_tests, to_tests):
        os.close(descriptor)
    if is_the_code:
        silence_the_streams()
        try:
            serve_the_code(path, link["Peer"](from_tests, to_tests, guards_secrets=False))
        finally:
            os._exit(0)
    suite = json.loads(sys.stdin.buffer.read())
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    silence_the_streams()
    peer = link["Peer"](from_code, to_code, guards_secrets=True)
    setup, *scripts = (compile(text, "test", "exec", dont_inherit=True) for text in (suite["setup"], *suite["scripts"]))
    try:
        namespace = tests_namespace(peer, suite, [setup, *scripts])
        exec(setup, namespace)
    except BaseException as error:
        print(json.dumps(failure_of(error, peer)), file=verdicts)
        return
    for script in scripts:
        try:
            exec(script, namespace)
            failure = failure_of(EOFError(), peer) if peer.has_ended else None
        except BaseException as error:
            failure = failure_of(error, peer)
        print(json.dumps(failure), file=verdicts)


def run_call(path: str, name: str) -> None:
    """Prints what the function returns for the arguments on the standard input. It is compared outside the sandbox."""
    import json

    arguments = list(map(with_whole_keys, json.loads(sys.stdin.buffer.read())))
    results = os.fdopen(os.dup(1), "w")
    errors = os.dup(2)
    silence_the_streams()
    try:
        names = loaded(path, "solution", PRELUDE)
        is_a_method = hasattr(names.get("Solution"), name)
        result = (getattr(names["Solution"](), name) if is_a_method else names[name])(*arguments)
        print(json.dumps(result, default=as_json), file=results, flush=True)
    finally:
        os.dup2(errors, 2)


def with_whole_keys(argument: Any) -> Any:
    """JSON has turned a dict's whole numbers into text."""
    if isinstance(argument, dict) and all(key.lstrip("-").isdecimal() for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


if __name__ == "__main__":
    if sys.argv[1] == "scripts":
        run_scripts(sys.argv[2])
    elif sys.argv[1] == "call":
        run_call(sys.argv[2], sys.argv[3])
    else:
        loaded(sys.argv[2], "__main__")
