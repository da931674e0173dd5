"""Scores a response 1 if its code passes all the row's tests, and otherwise 0. Only a fault of the sandbox raises."""

import functools
import json
import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from megatron_rl.rewards.code.extraction import as_program, last_code_block
from megatron_rl.rewards.code.suites import Case, Suite, read_suite
from megatron_rl.runtime.errors import InputError, RunError, excerpt
from megatron_rl.sandbox.sandbox import CommandResult, Sandbox, SandboxError

type Kind = Literal["no_code", "syntax_error", "wrong_answer", "error", "exited", "timeout", "limit"]

KINDS: tuple[Kind, ...] = get_args(Kind.__value__)
TOTAL_SECONDS = 120.0
TOLERANCE = 1e-6  # for numbers with a fraction, absolute or relative
SOLUTION = "solution.py"
# Tests that name one of these without importing it count on the solution to have done so.
MODULES = sys.stdlib_module_names | {"numpy"}
_ERROR_KINDS: dict[str, Kind] = {
    "AssertionError": "wrong_answer",
    "SyntaxError": "syntax_error",
    "IndentationError": "syntax_error",
    "TabError": "syntax_error",
    "MemoryError": "limit",
    "exited": "exited",
}
_FRACTION = re.compile(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?")


class Failure(NamedTuple):
    kind: Kind
    text: str


def graded(conclusion: str, row: dict[str, Any], total_seconds: float = TOTAL_SECONDS) -> dict[str, Any]:
    return score_code(last_code_block(conclusion) or "", row, total_seconds)


def score_code(code: str | bytes, row: dict[str, Any], total_seconds: float = TOTAL_SECONDS) -> dict[str, Any]:
    """The score, the share of tests that passed, and 1 under the kind of the first failure."""
    try:
        suite = read_suite(row)
    except InputError as error:
        raise RunError(f"the row cannot be graded: {error}") from None
    code = code.decode(errors="replace") if isinstance(code, bytes) else code
    if code.strip():
        results = _results(as_program(code, suite.opening, suite.function), suite, total_seconds)
    else:
        results = [Failure("no_code", "there is no Python to run")]
    failure = next(filter(None, results), None)
    passed = results.count(None) / len(suite)
    parts: dict[str, Any] = {"score": float(passed == 1 and not failure), "tests_passed": passed}
    parts |= {kind: float(failure is not None and failure.kind == kind) for kind in KINDS}
    return parts | ({"failure": f"test {results.index(failure) + 1}: {failure.text}"} if failure else {})


def _results(program: str, suite: Suite, total_seconds: float) -> list[Failure | None]:
    """For the tests in order, as far as they ran. If two sandboxes in a row end under the code, it has ended them."""
    for _ in range(2):
        with Sandbox() as sandbox:
            sandbox.write(SOLUTION, program)
            try:
                if suite.scripts:
                    return _run_scripts(sandbox, suite, total_seconds)
                return list(_run_cases(sandbox, suite, total_seconds))
            except SandboxError:
                continue
    return [Failure("limit", "the code ended its sandbox")]


def _run_scripts(sandbox: Sandbox, suite: Suite, total_seconds: float) -> list[Failure | None]:
    sandbox.write("link.py", _source("link.py"))
    words = set(re.findall(r"(\w+)\.", "\n".join([suite.setup, *suite.scripts])))
    job = {"opening": suite.opening, "setup": suite.setup, "scripts": suite.scripts}
    job |= {"under_test": list(suite.under_test), "modules": list(words & MODULES)}
    done = sandbox.run(
        _harness(sandbox, "scripts"), json.dumps(job), seconds=min(sandbox.settings.seconds, total_seconds)
    )
    verdicts = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
    results = [verdict and _error(*verdict) for verdict in verdicts]
    if len(results) < len(suite) or done.limit:
        results.append(_ending(done) or Failure("exited", "the tests did not all run"))
    return results


def _run_cases(sandbox: Sandbox, suite: Suite, seconds_left: float) -> Iterator[Failure | None]:
    """Each gets a new process. No expected result enters the sandbox."""
    command = _harness(sandbox, "call", suite.function) if suite.function else _harness(sandbox, "program")
    for case in suite.cases:
        given = json.dumps(case.given) if suite.function else case.given
        done = sandbox.run(command, given, seconds=max(min(sandbox.settings.seconds, seconds_left), 0.01))
        seconds_left -= done.seconds
        failure = _ending(done) or (_check_result if suite.function else _check_output)(done.stdout, case)
        if seconds_left < 0 and not failure:
            failure = Failure("timeout", "the tests together passed total_seconds")
        yield failure
        if failure and failure.kind not in ("wrong_answer", "error"):  # the next would mostly fail alike, and slowly
            return


def _harness(sandbox: Sandbox, mode: str, *arguments: str) -> list[str]:
    """The code may write any file, so the harness is an argument, and imports from no folder that it can write."""
    start = "import sys; del sys.path[0]; exec(sys.argv.pop(), {'__name__': '__main__'})"
    return [sandbox.python, "-s", "-c", start, mode, SOLUTION, *arguments, _source("harness.py")]


@functools.cache
def _source(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _ending(done: CommandResult) -> Failure | None:
    if done.limit:
        return Failure("timeout" if done.limit == "time" else "limit", f"the code passed the limit on {done.limit}")
    if not done.exit_code:
        return None
    name, _, text = done.stderr.strip()[-2000:].rpartition("\n")[2].partition(": ")
    if name.isidentifier() and name != "AssertionError":
        return _error(name, text)
    return Failure("error", f"the code ended with status {done.exit_code}")


def _error(name: str, text: str) -> Failure:
    return Failure(_ERROR_KINDS.get(name, "error"), f"{name}: {text}"[:300].removesuffix(": "))


def _check_output(printed: str, case: Case) -> Failure | None:
    """Word by word, as contests' judges do by default."""
    words = printed.split()
    expected = case.accepted[0].split()
    if len(words) == len(expected) and all(map(_same_word, words, expected)):
        return None
    return Failure("wrong_answer", f"the code printed {excerpt(printed)}")


def _same_word(word: str, expected: str) -> bool:
    """A whole number gets no relative tolerance, though it may be written as 5.0."""
    if word == expected or (word.lower() == expected.lower() and word.lower() in ("yes", "no")):
        return True
    try:
        if _FRACTION.fullmatch(expected):
            return _same_value(float(word), float(expected))
        return bool(_FRACTION.fullmatch(word)) and abs(Decimal(word) - int(expected)) <= TOLERANCE
    except (ValueError, ArithmeticError):
        return False


def _check_result(returned: str, case: Case) -> Failure | None:
    try:
        value = json.loads(returned)
        if any(_same_value(value, expected) for expected in case.accepted):
            return None
    except (ValueError, RecursionError, OverflowError):
        return Failure("exited", "the code ended before the call returned")
    return Failure("wrong_answer", f"the code returned {excerpt(value)}")


def _same_value(value: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return isinstance(value, list) and len(value) == len(expected) and all(map(_same_value, value, expected))
    if isinstance(expected, dict):
        has_the_keys = isinstance(value, dict) and value.keys() == expected.keys()
        return has_the_keys and all(_same_value(value[key], item) for key, item in expected.items())
    if isinstance(expected, float) and type(value) in (int, float):
        return math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(value == expected)
