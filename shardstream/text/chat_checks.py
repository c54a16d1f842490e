"""Checks that each part of a conversation is in the text that a chat template rendered.

Each function returns a description of the first problem, or None.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardstream.ingest.chat import ASSISTANT, Message
from shardstream.text.markers import MarkedText, Turns, list_reasoning_texts

# No escaping scheme, such as JSON's or XML's, changes these characters.
_ASCII_WORD = re.compile(r"[A-Za-z0-9]+")


def contains_text(rendered: str, text: str) -> bool:
    """Return whether `text` is in `rendered`, where it may be escaped or indented."""
    if text in rendered:
        return True
    return all(word in rendered for word in _ASCII_WORD.findall(text))


def has_answer(marked: MarkedText, message: Message, index: int) -> bool:
    """Return whether the text of the assistant's `message`, after any reasoning, was rendered."""
    answer = (message.get("content") or "").rpartition("</think>")[2].strip()
    if not answer:
        return True
    start = marked.offsets.get(f"{index}s")
    stop = marked.offsets.get(f"{index}e")
    if start is None or stop is None:
        return False
    return contains_text(marked.text[start:stop], answer)


def has_reasoning(marked: MarkedText, message: Message, index: int) -> bool:
    """Return whether all reasoning of the assistant's `message` was rendered."""
    texts = list_reasoning_texts(message)
    if not texts:
        return True
    return f"{index}r" in marked.offsets and all(contains_text(marked.text, t) for t in texts)


def find_call_problem(turn_text: str, message: Message, index: int) -> str | None:
    """Check the name and the arguments of each tool call of `message`, against its turn."""
    for call in message.get("tool_calls") or ():
        name = call["function"]["name"]
        arguments = call["function"].get("arguments")
        if not contains_text(turn_text, name):
            return f"leaves out the call of {name!r} in message {index + 1}."
        if isinstance(arguments, str):
            is_stringified = json.dumps(arguments, ensure_ascii=False) in turn_text
            arguments = json.loads(arguments)
        else:
            python_text = repr(arguments)
            is_stringified = bool(arguments) and python_text in turn_text
            is_stringified = is_stringified and python_text not in (message.get("content") or "")
        if is_stringified and isinstance(arguments, dict):
            return f"renders the arguments of {name!r} in message {index + 1} as a literal."
        for text in _iter_texts(arguments):
            if not contains_text(turn_text, text):
                return f"leaves out {text!r:.60} from the call of {name!r} in message {index + 1}."
    return None


def find_tool_problem(text: str, tools: Sequence[Mapping[str, Any]]) -> str | None:
    """Check the name, the description and the parameter names of each tool definition."""
    for tool in tools:
        function = tool.get("function", tool)
        parts = [function.get("name"), function.get("description")]
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            parts += parameters["properties"]
        for part in parts:
            if isinstance(part, str) and not contains_text(text, part):
                return f"leaves out {part!r:.60} from the definition of the tool {parts[0]!r}."
    return None


def find_mask_problem(marked: MarkedText, messages: Sequence[Message], turns: Turns) -> str | None:
    """Check that no turn of the assistant overlaps the text of another role."""
    learned_spans = [
        span
        for index, spans in turns.items()
        if messages[index]["role"] == ASSISTANT
        for span in spans
    ]
    for index, message in enumerate(messages):
        text_stop = marked.offsets.get(f"{index}e")
        if message["role"] == ASSISTANT or text_stop is None:
            continue
        text_start = marked.offsets.get(f"{index}s", text_stop)
        if any(start < text_stop and text_start < stop for start, stop in learned_spans):
            return f"puts the {message['role']} message {index + 1} inside the assistant's turn."
    return None


def find_unlearned_reasoning(marked: MarkedText, turns: Turns) -> str | None:
    """Check that each turn covers its rendered reasoning, which generation tags may exclude."""
    for index, spans in turns.items():
        offset = marked.offsets.get(f"{index}r")
        if offset is None or not spans:
            continue
        if not any(start <= offset < stop for start, stop in spans):
            return (
                f"renders the reasoning of message {index + 1} as a prompt, which is not learned."
            )
    return None


def _iter_texts(value: Any) -> Iterator[str]:
    """Yield the keys, strings and integers of a JSON value. Templates spell the rest variously."""
    if isinstance(value, dict):
        for key, item in value.items():
            if item is not None:
                yield key
                yield from _iter_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item)
    elif type(value) in (str, int):
        yield str(value)
