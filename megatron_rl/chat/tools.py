"""Brings tools and their calls into OpenAI's form, which every chat template takes."""

import contextlib
import hashlib
import json
import re
from typing import Any

from megatron_rl.chat.strictness import NotUnderstood, understood
from megatron_rl.data.cells import structured
from megatron_rl.runtime.errors import InputError, excerpt

type Tools = list[dict[str, Any]]
type CallObject = dict[str, Any]

MOST_NESTING = 100  # of a tool's schema, or of a call's arguments
_WRAPPER_KEYS = ("type", "function", "id")
_FUNCTION_KEYS = ("name", "arguments", "parameters")  # Llama calls the arguments parameters


def checked_tools(given: Any, name: str) -> Tools | None:
    tools = structured(given)
    if tools is None or (isinstance(tools, str | list) and not tools):
        return None
    if not isinstance(tools, list):
        raise NotUnderstood(f"{name} must be a list of tool definitions, not {excerpt(tools)}")
    return [_checked_tool(structured(tool), name) for tool in tools]


def _checked_tool(tool: Any, name: str) -> dict[str, Any]:
    """The keys of the function itself are left to the template, which shows them to the model."""
    if isinstance(tool, dict) and tool.get("function") is not None:
        function = structured(understood(tool, _WRAPPER_KEYS, f"a tool in {name}")["function"])
    elif isinstance(tool, dict):
        function = {key: value for key, value in tool.items() if key not in ("type", "function")}
    else:
        function = None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise NotUnderstood(f"each tool in {name} must be a function with a name, unlike {excerpt(tool)}")
    if tool.get("type") not in (None, "function"):
        raise NotUnderstood(f"a tool in {name} has the type {excerpt(tool['type'])}, and only functions can be shown")
    if "input_schema" in function and "parameters" not in function:  # as Anthropic's API calls them
        function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": structured(function["parameters"])}
    _refuse_deep_nesting(function, f"a tool in {name}")
    return {"type": "function", "function": function}


def checked_calls(given: Any, name: str, place: int) -> list[CallObject]:
    """`place` is that of their message, and tells apart the ids that are made up for calls without any."""
    calls = structured(given)
    calls = calls if isinstance(calls, list) else [calls]
    return [_checked_call(structured(call), f"a call in {name}", f"{place}.{n}") for n, call in enumerate(calls)]


def _checked_call(given: Any, what: str, usual_id: str) -> CallObject:
    if isinstance(given, dict) and given.get("function") is not None:
        call = understood(given, _WRAPPER_KEYS, what)
        function = understood(structured(call["function"]), _FUNCTION_KEYS, what)
    else:
        call = function = understood(given, (*_WRAPPER_KEYS, *_FUNCTION_KEYS), what)
    if call.get("type", "function") != "function":
        raise NotUnderstood(f"{what} has the type {excerpt(call['type'])}, and only functions can be called")
    if not isinstance(function.get("name"), str) or ("arguments" in function and "parameters" in function):
        raise NotUnderstood(f"{what} needs a name, and its arguments under one key, unlike {excerpt(given)}")
    arguments = _decoded(function.get("arguments", function.get("parameters", {})))
    _refuse_deep_nesting(arguments, what)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": call_id(call.get("id") or usual_id), "type": "function", "function": function}


def _decoded(arguments: Any) -> Any:
    """OpenAI's API has them as JSON text, which exports often encode again. What is no object stays as it was."""
    value = arguments
    with contextlib.suppress(ValueError):
        while isinstance(value, str) and value.lstrip().startswith('"'):
            value = json.loads(value)
    value = {} if value == "" else structured(value)
    return value if isinstance(value, dict) else arguments


def call_id(given: object) -> str:
    """Mistral's templates demand nine letters and digits."""
    text = str(given)
    return text if re.fullmatch(r"[a-zA-Z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def is_nested_beyond(value: Any, depth: int) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return depth < 0 or (isinstance(items, list) and any(is_nested_beyond(item, depth - 1) for item in items))


def _refuse_deep_nesting(value: Any, what: str) -> None:
    if is_nested_beyond(value, MOST_NESTING):
        raise InputError(f"{what} is nested more than {MOST_NESTING} deep; flatten it")
