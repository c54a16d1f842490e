"""The normal form of a conversation, which chat templates render.

A message has a `role` and a `content`, which is one string. These keys are optional:

    reasoning_content  The reasoning that precedes the content, as a string.
    tool_calls         OpenAI's calls, with the arguments as objects.
    weight             1 or 0 if the record states whether the message is learned.
    unlearned_spans    The character ranges [start, stop) of `content` that are not learned.

It may also have keys that only templates read, such as `name` and `tool_call_id`.
"""

import json
from typing import Any, NamedTuple

from shardstream.format.schema import CHOSEN, REJECTED
from shardstream.ingest.chat.values import encode_json

Message = dict[str, Any]
MESSAGES = "messages"
TOOLS = "tools"
TEMPLATE_KWARGS = "chat_template_kwargs"
SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
REASONING_CONTENT = "reasoning_content"
TOOL_CALLS = "tool_calls"
WEIGHT = "weight"
UNLEARNED_SPANS = "unlearned_spans"
# By field of conversations: the stored field in which `keep_text` keeps their JSON. The names
# differ from those of a plain preference's texts, such as `chosen_text`.
KEPT_CHAT_FIELDS = {
    MESSAGES: "messages_text",
    CHOSEN: "chosen_messages_text",
    REJECTED: "rejected_messages_text",
}


class Conversation(NamedTuple):
    """A normalized conversation. The attribute names are the keys of its JSON.

    Attributes:
        messages: The turns, each with a role and a content.
        tools: The definitions of the functions that the assistant may call.
        prompt: The number of leading messages that are context, and are not learned. If that is all
            of them, the conversation is a prompt, whose answer a model will generate.
        chat_template_kwargs: Template variables for this conversation alone.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    prompt: int = 0
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def is_prompt(self) -> bool:
        return self.prompt == len(self.messages)

    def serialize(self) -> bytes:
        """Return the JSON, which is only the list of messages if there is nothing else."""
        if not (self.tools or self.prompt or self.chat_template_kwargs):
            return encode_json(self.messages).encode()
        attributes = self._asdict()
        if not self.chat_template_kwargs:
            del attributes[TEMPLATE_KWARGS]
        return encode_json(attributes).encode()

    @classmethod
    def parse(cls, text: str) -> Conversation:
        """Return the conversation whose `serialize` gave `text`."""
        value = json.loads(text)
        if isinstance(value, list):
            return cls(value)
        return cls(**value)


def make_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_learned(message: Message) -> bool | None:
    """Return the loss flag of the normalized `message`, or None if it has none."""
    if WEIGHT in message:
        return bool(message[WEIGHT])
    return None
