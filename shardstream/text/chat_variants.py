"""The equivalent representations of a conversation that different chat templates require."""

import json
from collections.abc import Iterator

from shardstream.ingest.chat import Message
from shardstream.ingest.chat.conversation import REASONING_CONTENT, UNLEARNED_SPANS


def iter_variants(messages: list[Message], source: str) -> Iterator[list[Message]]:
    """Yield `messages`, then the other representations that the template `source` may expect."""
    yield from _iter_tool_call_variants(messages)
    has_reasoning = any(message.get(REASONING_CONTENT) for message in messages)
    if REASONING_CONTENT in source or not has_reasoning:
        return
    # transformers already passes the reasoning under the keys `reasoning_content` and `thinking`.
    if "reasoning" in source:
        yield from _iter_tool_call_variants(list(map(_rename_reasoning, messages)))
    if "think>" in source:
        yield from _iter_tool_call_variants(list(map(_inline_reasoning, messages)))


def convert_to_parts(messages: list[Message]) -> list[Message]:
    """Return `messages` with each text as a list of one part, as multimodal templates expect."""
    return [
        {**message, "content": [{"type": "text", "text": message.get("content") or ""}]}
        for message in messages
    ]


def _rename_reasoning(message: Message) -> Message:
    renamed = dict(message)
    if REASONING_CONTENT in renamed:
        renamed["reasoning"] = renamed.pop(REASONING_CONTENT)
    return renamed


def _inline_reasoning(message: Message) -> Message:
    """Move the reasoning into a `<think>` block at the start of the text."""
    inlined = dict(message)
    reasoning = inlined.pop(REASONING_CONTENT, "").strip()
    if not reasoning:
        return message
    block = f"<think>\n{reasoning}\n</think>\n\n"
    inlined["content"] = block + (message.get("content") or "")
    if UNLEARNED_SPANS in message:
        inlined[UNLEARNED_SPANS] = [
            (start + len(block), stop + len(block)) for start, stop in message[UNLEARNED_SPANS]
        ]
    return inlined


def _iter_tool_call_variants(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    if not any(message.get("tool_calls") for message in messages):
        return
    for empty_content, serialize in (("", True), (None, False), (None, True)):
        yield [_convert_tool_calls(message, empty_content, serialize) for message in messages]


def _convert_tool_calls(message: Message, empty_content: str | None, serialize: bool) -> Message:
    """Use `empty_content` for a missing text and, if `serialize`, JSON text for the arguments."""
    calls = [dict(call) for call in message.get("tool_calls") or ()]
    if not calls:
        return message
    if serialize:
        for call in calls:
            arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
            call["function"] = {**call["function"], "arguments": arguments}
    return {**message, "content": message.get("content") or empty_content, "tool_calls": calls}
