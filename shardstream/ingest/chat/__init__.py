"""Conversion of every style of conversation to one normal form, which passes a write as JSON."""

from shardstream.ingest.chat.assembly import (
    ANSWER_KEYS,
    CONTEXT_PARTS,
    KTO_LABEL_KEYS,
    PARTS,
    SIDES_AS_PARTS,
    assemble_chats,
    find_chat_parts,
    find_placeholders,
)
from shardstream.ingest.chat.builder import COMPLETION, HISTORY, INPUT, REASONING
from shardstream.ingest.chat.conversation import (
    ASSISTANT,
    MESSAGES,
    SYSTEM,
    TOOLS,
    USER,
    Conversation,
    Message,
    is_learned,
)
from shardstream.ingest.chat.messages import (
    REASONING_KEYS,
    ends_with_answer,
    has_messages,
    is_turn_pair,
)
from shardstream.ingest.chat.values import decode_arrow_values

__all__ = [
    "ANSWER_KEYS",
    "ASSISTANT",
    "COMPLETION",
    "CONTEXT_PARTS",
    "HISTORY",
    "INPUT",
    "KTO_LABEL_KEYS",
    "MESSAGES",
    "PARTS",
    "REASONING",
    "REASONING_KEYS",
    "SIDES_AS_PARTS",
    "SYSTEM",
    "TOOLS",
    "USER",
    "Conversation",
    "Message",
    "assemble_chats",
    "decode_arrow_values",
    "ends_with_answer",
    "find_chat_parts",
    "find_placeholders",
    "has_messages",
    "is_learned",
    "is_turn_pair",
]
