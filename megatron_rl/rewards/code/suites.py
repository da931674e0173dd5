"""Reads a row's tests, as MBPP, HumanEval, APPS, TACO and LiveCodeBench store them."""

import ast
import base64
import builtins
import contextlib
import functools
import io
import json
import pickle
import re
import warnings
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron_rl.data.cells import structured
from megatron_rl.prompts.columns import MISSING, Row, is_filled, lookup
from megatron_rl.runtime.errors import InputError, excerpt

MOST_TEST_BYTES = 2**30  # of one row, once they are unpacked
LARGE_CHARACTERS = 20_000
TEST_COLUMNS = ("test_list", "test", "input_output", "public_test_cases", "private_test_cases")
_IN_AN_ANSWER = "reward_model.ground_truth"  # where verl's data sets keep what APPS has in input_output
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solutions", "solution")
FORMS = (
    "give test_list with asserts, test with a function check and entry_point, input_output with inputs and outputs, "
    "or LiveCodeBench's public_test_cases, as data.map can"
)


class Case(NamedTuple):
    given: Any  # the standard input, or a call's arguments
    accepted: list[Any]  # the output, or the values that the call may return


@dataclass
class Suite:
    """Has either `scripts` or `cases`."""

    scripts: list[str] = field(default_factory=list)  # each is one test, which passes unless it raises
    setup: str = ""  # that runs before them
    cases: list[Case] = field(default_factory=list)
    function: str = ""  # under test. Cases without one go to the standard input
    opening: str = ""  # code in the prompt, which ends inside that function
    reference: str | None = None  # a solution that should pass

    @functools.cached_property
    def under_test(self) -> set[str]:
        """The names that the code must define, as far as the row shows."""
        if self.function or not self.scripts:
            return {self.function} - {""}
        nodes = [node for script in self.scripts for node in ast.walk(_parsed(script) or ast.Pass())]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        if len(used) == 1:  # even if Python has a built-in of that name
            return used
        return defined_names(self.reference or "") & used

    @property
    def names_to_show(self) -> set[str]:
        """Without which no response can pass."""
        first_call = re.search(r"^assert\W+(\w+)\(", "".join(self.scripts[:1]))
        guessed = {first_call[1]} if first_call and not hasattr(builtins, first_call[1]) else set()
        return self.under_test or guessed

    def __len__(self) -> int:
        return len(self.scripts) + len(self.cases)


def has_large_tests(row: Row) -> bool:
    """Such as LiveCodeBench's, which take long to read, and are surely not empty."""
    cells = (_column(row, name) for name in (*TEST_COLUMNS, _IN_AN_ANSWER))
    return any(isinstance(cell, str) and len(cell) > LARGE_CHARACTERS for cell in cells)


def read_suite(row: Row) -> Suite:
    if _column(row, "test_list") or _column(row, "test"):
        suite = _scripts(row)
    elif _column(row, "public_test_cases") or _column(row, "private_test_cases"):
        suite = _livecodebench(row)
    elif name := next((name for name in ("input_output", _IN_AN_ANSWER) if _column(row, name)), None):
        tests = structured(_column(row, name))
        if isinstance(tests, str) and tests.startswith("eJ"):  # as zlib begins, in base64
            tests = structured(_unpacked(tests, name))
        suite = _inputs_and_outputs(tests, name)
    else:
        raise InputError(f"it has no tests; {FORMS}")
    if not suite:
        raise InputError("its list of tests is empty; leave the row out, as data.map can")
    suite.reference = _reference(row)
    return suite


def defined_names(source: str) -> set[str]:
    """The functions and classes at its top level."""
    tree = _parsed(source)
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)} if tree else set()


def _column(row: Row, name: str) -> Any:
    value = lookup(row, name)
    return value if value is not MISSING and is_filled(value) else None


def _texts(row: Row, name: str) -> list[str]:
    value = structured(_column(row, name)) or []
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be Python, as a text or a list of texts, not {excerpt(value)}")
    return [text.replace("\r\n", "\n") for text in texts if text.strip()]


def _parsed(source: str) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _scripts(row: Row) -> Suite:
    function = str(_column(row, "entry_point") or "")
    setup = "\n".join([*_texts(row, "test_imports"), *_texts(row, "test_setup_code")])
    if not _parsed(setup):
        raise InputError(f"test_imports or test_setup_code is not valid Python: {excerpt(setup)}")
    scripts = [_runnable(text, name, function) for name in ("test_list", "test") for text in _texts(row, name)]
    prompt = _column(row, "prompt")
    opening = prompt if isinstance(prompt, str) and function in defined_names(prompt) else ""
    return Suite(scripts, setup, function=function, opening=opening)


def _runnable(source: str, column: str, function: str) -> str:
    """A test that checks nothing when it is run would pass any code."""
    source = source.strip()
    tree = _parsed(source)
    if not tree:
        raise InputError(f"{column} is not valid Python: {excerpt(source)}")
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    defined = defined_names(source)
    if "check" in defined - called:
        if not function:
            raise InputError(f"{column} defines check, and so needs the function's name in a column entry_point")
        return f"{source}\ncheck({function})"
    checks = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes) or defined & called
    if not checks or "__main__" in source or any(name.startswith("test") for name in defined - called):
        raise InputError(
            f"running {column} would not run its checks: {excerpt(source)}; write plain asserts or a function "
            "check(candidate), since pytest's and unittest's forms are not collected"
        )
    return source


def _inputs_and_outputs(tests: Any, column: str) -> Suite:
    inputs, outputs = (tests.get(key) if isinstance(tests, dict) else None for key in ("inputs", "outputs"))
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        lists = "the lists inputs and outputs, of one length"
        raise InputError(f"{column} must have {lists}, unlike {excerpt(tests)}; {FORMS}")
    function = tests.get("fn_name") or ""
    if not function:
        return Suite(cases=[Case(_as_input(given), [_as_stream(output)]) for given, output in zip(inputs, outputs)])
    cases = []
    is_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)  # as APPS mostly has them
    for given, output in zip(inputs, outputs):
        if isinstance(given, str):  # as LiveCodeBench's tests are, when they are brought into this form
            cases.append(_call_in_json(given, output))
        elif isinstance(given, list):
            cases.append(Case(given, [output, output[0]] if is_wrapped else [output]))
        else:
            raise InputError(f"with fn_name, each input in {column} is a list of arguments, unlike {excerpt(given)}")
    return Suite(cases=cases, function=str(function))


def _as_input(given: Any) -> str:
    """In a list of lines, the last one ends as the others do."""
    return f"{_as_stream(given)}\n" if isinstance(given, list) else _as_stream(given)


def _as_stream(value: Any) -> str:
    return "\n".join(map(_as_stream, value)) if isinstance(value, list) else str(value)


def _call_in_json(given: str, output: Any) -> Case:
    try:
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return Case(arguments, [json.loads(output) if isinstance(output, str) else output])
    except ValueError:
        raise InputError(
            f"a call's input must have one JSON value a line, and its output one: {excerpt(given)}"
        ) from None


def _livecodebench(row: Row) -> Suite:
    tests = []
    for name in ("public_test_cases", "private_test_cases"):
        listed = structured(_column(row, name) or [])
        listed = structured(_unpacked(listed, name)) if isinstance(listed, str) else listed
        if not isinstance(listed, list) or not all(_is_a_case(test) for test in listed):
            raise InputError(f"{name} must list tests with the texts input and output, unlike {excerpt(listed)}")
        tests += listed
    if not any(test.get("testtype") == "functional" for test in tests):
        return Suite(cases=[Case(test["input"], [test["output"]]) for test in tests])
    metadata = structured(_column(row, "metadata"))
    if not isinstance(metadata, dict) or not metadata.get("func_name"):
        raise InputError("its tests call a function, whose name must be func_name in the column metadata")
    return Suite(cases=[_call_in_json(test["input"], test["output"]) for test in tests], function=metadata["func_name"])


def _is_a_case(test: Any) -> bool:
    return isinstance(test, dict) and all(isinstance(test.get(key), str) for key in ("input", "output"))


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpacked(packed: str, column: str) -> Any:
    """LiveCodeBench pickles a text of JSON, compresses that, and stores it in base64."""
    try:
        return _TextOnly(io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(packed), MOST_TEST_BYTES))).load()
    except Exception as error:  # a broken pickle may raise anything
        raise InputError(f"{column} is neither JSON nor LiveCodeBench's packed form of up to 1 GiB: {error}") from None


def _reference(row: Row) -> str | None:
    for name in _SOLUTION_COLUMNS:
        value = structured(_column(row, name))
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str):
            return value.replace("\r\n", "\n")
    return None
