"""The texts of JSON conversations, for the filters that compare words."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardstream.format.schema import CHOSEN, REJECTED
from shardstream.ingest.chat import MESSAGES, Conversation

# The input fields that hold conversations, if the samples are chats.
CHAT_FIELDS = (MESSAGES, CHOSEN, REJECTED)


class MessageText(NamedTuple):
    role: str
    text: str


def iter_message_texts(conversation: str) -> Iterator[MessageText]:
    """Yield the reasoning, the content and the call arguments of each message, if not empty."""
    for message in Conversation.parse(conversation).messages:
        texts = [message.get("reasoning_content"), message.get("content")]
        texts.append("\n".join(_iter_values(message.get("tool_calls") or [])))
        for text in texts:
            if text:
                yield MessageText(message["role"], str(text))


def _iter_values(value: Any) -> Iterator[str]:
    """Yield the scalars in the JSON `value`. Serializing a string would escape its line breaks."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_values(item)
    elif isinstance(value, str):
        yield value
    else:
        yield json.dumps(value)
