"""Conversion of a message's content parts to one string, and of its training flags to ranges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from shardstream.errors import InputError
from shardstream.ingest.chat.conversation import TOOL, WEIGHT, Message
from shardstream.ingest.chat.key_paths import KeyPath, copy_without_nulls
from shardstream.ingest.chat.tools import ToolCall, normalize_calls
from shardstream.ingest.chat.values import format_text, is_nan, is_sequence, parse_serialized

type Span = tuple[int, int]

# The keys with which different toolkits include a message or a part in the loss, or exclude it.
_LOSS_FLAG_KEYS = (WEIGHT, "loss_weight", "train", "training", "loss")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking")
_CALL_TYPES = ("tool_call", "tool_use")
_RESULT_TYPE = "tool_result"
_TEXT_KEYS = ("text", "value", "content")


@dataclass
class Content:
    """The parts of one message, by type.

    Attributes:
        text: The concatenated text parts.
        reasoning: The concatenated reasoning parts.
        calls: The tool calls.
        flagged_spans: The range in `text` of each text part, with its loss flag or None.
        other_flags: The loss flags of the parts that are not text.
    """

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    flagged_spans: list[tuple[Span, bool | None]] = field(default_factory=list)
    other_flags: list[bool | None] = field(default_factory=list)


def pop_loss_flag(remaining: dict[str, Any], path: KeyPath) -> bool | None:
    """Remove the loss flags from `remaining`, and return their value, or None if there is none."""
    path.remove_ignored(remaining, _LOSS_FLAG_KEYS)
    keys = [key for key in _LOSS_FLAG_KEYS if key in remaining]
    for key in keys:
        if remaining[key] not in (0, 1):
            raise InputError(
                f"{path.name}.{key} must be 0 or 1, got {remaining[key]!r:.60}.",
                remedy="Correct it: a loss mask cannot hold other weights.",
            )
    if not keys:
        return None
    return bool(path.pop_synonyms(remaining, keys))


def has_typed_parts(value: Any) -> bool:
    """Return whether `value` is a list of content parts, and not the data of a tool's result."""
    if not is_sequence(value):
        return False
    for item in value:
        if not isinstance(item, Mapping):
            continue
        part_type = str(item.get("type"))
        if part_type in _TEXT_TYPES and any(key in item for key in _TEXT_KEYS):
            return True
        if any(medium in part_type for medium in ("image", "audio", "video")):
            return True
    return False


def split_tool_results(message: Mapping[str, Any], path: KeyPath) -> list[Mapping[str, Any]]:
    """Return `message`, with each of Anthropic's `tool_result` parts as a message of its own."""
    parts: Any = message.get("content")
    if not (is_sequence(parts) and any(map(_is_tool_result, parts))):
        return [message]
    messages: list[Mapping[str, Any]] = []
    for is_result, group in groupby(parts, _is_tool_result):
        if is_result:
            messages += [_convert_tool_result(part, path.join("content")) for part in group]
        else:
            messages.append({**message, "content": list(group)})
    if all(map(_is_tool_result, parts)):
        # No part is left for the user's message, so its other keys apply to the results.
        other_keys = {key: value for key, value in message.items() if key != "content"}
        return [other_keys | dict(result) for result in messages]
    return messages


def _is_tool_result(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == _RESULT_TYPE


def _convert_tool_result(part: Mapping[str, Any], path: KeyPath) -> Message:
    remaining = copy_without_nulls(part)
    del remaining["type"]
    message = {"role": TOOL, "content": remaining.pop("content", "")}
    if "tool_use_id" in remaining:
        message["tool_call_id"] = remaining.pop("tool_use_id")
    # A result is not learned, and its text describes the error.
    if remaining.pop("is_error", None) is not None:
        path.report_ignored("is_error")
    path.report_unused(remaining)
    return message


def parse_content(value: Any, path: KeyPath) -> Content:
    """Return the parts in `value`: a string, a number, a content part, or a list of parts."""
    if is_nan(value):
        raise ValueError  # pandas marks a missing value with NaN
    if isinstance(value, Mapping):
        value = [value]
    if not is_sequence(value):
        return Content(format_text(value))
    content = Content()
    for part in value:
        if isinstance(part, str):
            part = {"text": part}
        _add_part(content, copy_without_nulls(part), path)
    return content


def _add_part(content: Content, remaining: dict[str, Any], path: KeyPath) -> None:
    part_type = remaining.pop("type", "text")
    flag = pop_loss_flag(remaining, path)
    if part_type in _TEXT_TYPES:
        start = len(content.text)
        content.text += _pop_text(remaining, _TEXT_KEYS, path)
        content.flagged_spans.append(((start, len(content.text)), flag))
    elif part_type in _REASONING_TYPES:
        if path.is_ignored(part_type):
            path.report_ignored(part_type)
            return
        path.report_reasoning(part_type)
        content.reasoning += _pop_text(remaining, (*_TEXT_KEYS, *_REASONING_TYPES), path)
        content.other_flags.append(flag)
    elif part_type in _CALL_TYPES:
        # LLaMA-Factory nests the call in `value`. Elsewhere, the part is the call.
        raw_call = remaining.pop("value", None)
        if raw_call is None:
            raw_call = remaining
            remaining = {}
        content.calls += normalize_calls(raw_call, path)
        content.other_flags.append(flag)
    else:
        raise InputError(
            f"{path.name} has a part of the type {part_type!r:.60}, but only text, reasoning and "
            "tool calls can be tokenized.",
            remedy="Remove the part or the record.",
        )
    path.report_unused(remaining)


def _pop_text(remaining: dict[str, Any], keys: tuple[str, ...], path: KeyPath) -> str:
    if remaining.keys().isdisjoint(keys):
        raise InputError(
            f"{path.name} has a part without text: {remaining!r:.120}.",
            remedy="Remove the part or the record.",
        )
    text = path.pop_synonyms(remaining, keys)
    return "" if text is None else format_text(text)


def parse_train_detail(raw_details: Any, text_length: int, path: KeyPath) -> list[Span]:
    """Return the ranges that Axolotl's `train_detail` leaves unlearned, or does not cover."""
    learned_spans = []
    unlearned_spans = []
    for detail in parse_serialized(raw_details):
        remaining = copy_without_nulls(detail)
        start = remaining.pop("begin_offset", None)
        last = remaining.pop("end_offset", None)
        flag = pop_loss_flag(remaining, path)
        are_integers = isinstance(start, int) and isinstance(last, int)
        if not (are_integers and 0 <= start <= last and start < text_length) or flag is None:
            raise InputError(
                f"{path.name} must have `train` and 0 <= begin_offset <= end_offset, within a "
                f"content of {text_length:,} characters, got {detail!r:.120}.",
                remedy="Correct it.",
            )
        path.report_unused(remaining)
        # Axolotl's `end_offset` is inclusive.
        span = (start, min(last + 1, text_length))
        if flag:
            learned_spans.append(span)
        else:
            unlearned_spans.append(span)
    edges = [0]
    for span in merge_spans(learned_spans):
        edges += span
    edges.append(text_length)
    return merge_spans([*unlearned_spans, *zip(edges[::2], edges[1::2], strict=True)])


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the union of `spans` as sorted, disjoint and non-empty ranges."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        elif start < stop:
            merged.append((start, stop))
    return merged
