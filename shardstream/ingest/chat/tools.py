"""Normalization of tool definitions and tool calls to OpenAI's format."""

import re
from collections.abc import Mapping
from typing import Any

from shardstream.errors import InputError
from shardstream.ingest.chat.key_paths import KeyPath, copy_without_nulls
from shardstream.ingest.chat.values import is_sequence, parse_serialized

type ToolCall = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def _parse_objects(value: Any, name: str) -> list[Mapping[str, Any]]:
    """Return the objects in `value`: one or a list, either of which may be serialized."""
    try:
        parsed = parse_serialized(value)
        if parsed is None:
            return []
        if not is_sequence(parsed):
            parsed = [parsed]
        objects = [parse_serialized(item) for item in parsed]
        if all(isinstance(item, Mapping) for item in objects):
            return objects
    except ValueError:
        pass
    raise InputError(
        f"{name} must be a JSON object or a list of objects, got {value!r:.120}.",
        remedy="Correct it.",
    )


def normalize_tools(raw_tools: Any, name: str) -> list[Any]:
    """Return the definitions in `raw_tools`. Errors refer to them as `name`."""
    tools = []
    for raw_tool in _parse_objects(raw_tools, name):
        tool = copy_without_nulls(raw_tool)
        if "function" not in tool and "name" in tool:
            tool = {"type": "function", "function": tool}
        if "function" in tool:
            function = copy_without_nulls(parse_serialized(tool["function"]))
            # This is Anthropic's name for the schema.
            if "input_schema" in function and "parameters" not in function:
                function["parameters"] = function.pop("input_schema")
            # Tables serialize the schema, since its keys differ between tools.
            if isinstance(function.get("parameters"), str):
                function["parameters"] = _parse_object(function["parameters"], f"{name}.parameters")
            tool["function"] = function
        tools.append(tool)
    return tools


def _parse_object(value: Any, name: str) -> Any:
    try:
        parsed = parse_serialized(value)
    except ValueError:
        raise InputError(
            f"{name} must be a JSON object, got {value!r:.120}.", remedy="Correct it."
        ) from None
    return {} if parsed is None else parsed


def normalize_calls(raw_calls: Any, path: KeyPath) -> list[ToolCall]:
    """Return the calls in `raw_calls`, each of which may or may not be wrapped in `function`."""
    return [_normalize_call(call, path) for call in _parse_objects(raw_calls, path.name)]


def _normalize_call(raw_call: Mapping[str, Any], path: KeyPath) -> ToolCall:
    remaining = copy_without_nulls(raw_call)
    call = {"type": remaining.pop("type", "function")}
    if "id" in remaining:
        call["id"] = remaining.pop("id")
    if "function" in remaining:
        function = copy_without_nulls(parse_serialized(remaining.pop("function")))
        path.report_unused(remaining)
        remaining = function
        path = path.join("function")
    if "name" not in remaining:
        raise InputError(f"{path.name} has no name: {raw_call!r:.120}.", remedy="Correct it.")
    # OpenAI stores the arguments as JSON text, which most templates would encode a second time.
    arguments = _parse_object(
        path.pop_synonyms(remaining, _ARGUMENT_KEYS), f"{path.name}.arguments"
    )
    call["function"] = {"name": str(remaining.pop("name")), "arguments": arguments}
    path.report_unused(remaining)
    return call


def parse_call_turn(value: Any, path: KeyPath) -> tuple[str, str, list[ToolCall]]:
    """Return the reasoning, the text and the calls of ShareGPT's `function_call` turn."""
    if not isinstance(value, str):
        return "", "", normalize_calls(value, path)
    reasoning = ""
    match = _LEADING_REASONING.match(value)
    if match:
        reasoning = match[1].strip("\n")
        value = value[match.end() :]
    tagged_calls = _TAGGED_CALL.findall(value)
    # In plain JSON, a tag is a part of an argument.
    if not tagged_calls or value.lstrip().startswith(("{", "[")):
        return reasoning, "", normalize_calls(value, path)
    return reasoning, _TAGGED_CALL.sub("", value).strip(), normalize_calls(tagged_calls, path)
