"""Recognizes an unused column that only repeats what the used columns of its record hold."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardstream.ingest.unused_keys import KeyRole, get_key_role, is_prose, split_key_words

_ANSWER_WORDS = ("answer", "response", "output", "completion", "reply", "solution", "target")
# Beside a worked solution, these keys hold its result.
_RESULT_KEYS = ("answer", "final_answer", "expected_answer")


def is_redundant(name: str, value: Any, used_values: Sequence[Any], answer: Any) -> bool:
    """Return whether dropping the column `name` loses no text.

    Args:
        name: The unused column.
        value: Its value in one record.
        used_values: The values of the record's used columns.
        answer: The used value that is learned last: a target, or a list of messages.
    """
    if get_key_role(name) in (KeyRole.LABEL, KeyRole.MEDIA):
        return False
    if isinstance(value, list):
        texts = list(_iter_texts(value))
        return bool(texts) and any(texts == list(_iter_texts(used)) for used in used_values)
    if not isinstance(value, str):
        return False
    text = value.strip()
    words = split_key_words(name)
    if words and words[-1] in _ANSWER_WORDS:
        # An answer that occurs in the question or in an earlier turn is still not learned.
        if isinstance(answer, list):
            answer = answer[-1:]
        answer_texts = list(_iter_texts(answer))
        if "_".join(words) in _RESULT_KEYS:
            pattern = re.compile(rf"(?<!\w){re.escape(text)}(?!\w)")
            return any(map(pattern.search, answer_texts))
        return _is_repeated(text, answer_texts)
    used_texts = list(_iter_texts(used_values))
    # Alpaca's `text` is its other columns in a prompt template.
    if words == ["text"] and all(used_text in text for used_text in used_texts):
        return True
    return _is_repeated(text, used_texts)


def _is_repeated(text: str, used_texts: Sequence[str]) -> bool:
    if text in used_texts:
        return True
    # A short text occurs inside a longer one by chance.
    return is_prose(text) and any(text in used_text for used_text in used_texts)


def _iter_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, Mapping):
        yield from _iter_texts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item)
