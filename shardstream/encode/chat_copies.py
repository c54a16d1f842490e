"""Finds the conversations that `Filters.copies` drops. Texts are compared as a pair's sides are."""

import json
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardstream.encode.exclusion import are_equal
from shardstream.format.block import Column
from shardstream.ingest.chat import ASSISTANT, Conversation, Message
from shardstream.ingest.strings import column_to_strings
from shardstream.ragged import Array


def find_copied_answers(conversations: Column) -> Array:
    """Return in which `conversations` every answer repeats the message before it."""
    rows = []
    questions = []
    answers = []
    for row, messages in enumerate(_parse_messages(conversations)):
        for previous, message in pairwise(messages):
            if message["role"] == ASSISTANT:
                rows.append(row)
                questions.append(_join_texts([previous]))
                answers.append(_join_texts([message]))
    answer_rows = np.array(rows, np.int64)
    is_copied = _compare_texts(questions, answers)
    has_only_copies = np.zeros(len(conversations), bool)
    has_only_copies[answer_rows[is_copied]] = True
    has_only_copies[answer_rows[~is_copied]] = False
    return has_only_copies


def find_equal_conversations(first: Column, second: Column) -> Array:
    """Return in which rows the conversations `first` and `second` have the same text."""
    first_texts = [_join_texts(messages) for messages in _parse_messages(first)]
    second_texts = [_join_texts(messages) for messages in _parse_messages(second)]
    return _compare_texts(first_texts, second_texts)


def _parse_messages(conversations: Column) -> list[list[Message]]:
    texts = column_to_strings(conversations).to_pylist()
    return [Conversation.parse(text).messages for text in texts]


def _join_texts(messages: Sequence[Message]) -> str:
    """Return the reasoning, content and tool calls of `messages` as one text."""
    parts = []
    for message in messages:
        parts.append(str(message.get("reasoning_content") or ""))
        parts.append(str(message.get("content") or ""))
        parts.append(json.dumps(message.get("tool_calls") or [], sort_keys=True))
    return "\0".join(parts)


def _compare_texts(first: list[str], second: list[str]) -> Array:
    return are_equal(pa.array(first, pa.large_string()), pa.array(second, pa.large_string()))
