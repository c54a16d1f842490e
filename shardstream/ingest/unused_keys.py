"""The rule for a key that no field uses: it is listed as ignored, or it raises.

The words of the key's name decide first. If they are unknown, the value decides: ids, counts and
short names are metadata, and prose, booleans, fractions and binary data are not. Integers and short
texts also go into a profile of the key, from which `column_checks` recognizes flags and choices.
"""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from shardstream.errors import OptionError, format_option
from shardstream.ingest.profiles import JUDGMENT_WORDS
from shardstream.ingest.stats import ColumnError, ReadStats


class KeyRole(Enum):
    """What the name of a key says about its values. Each value is the text for an error."""

    METADATA = "metadata"
    LABEL = "a label, a score or a weight"
    MEDIA = "an image or other media"
    CONTENT = "a part of the sample"
    UNKNOWN = "a flag, a score or a part of the sample"


def _compile_words(words: str) -> re.Pattern[str]:
    """Return a pattern that finds any of `words`, or its plural, in a snake_case name."""
    return re.compile(rf"(?<![^_])({'|'.join(words.split())})(e?s)?(?![^_])")


_LABEL_WORDS = _compile_words("""
    label class cls kto sentiment score reward rating rank ranking relevance similarity margin
    preference preferred winner correct correctness weight loss mask verdict
""")
# These names have a label's word, but describe the tokenization or the detected language.
_TECHNICAL_NAME = re.compile(r"(.*_)?((attention|tokens)_mask|lang(uage)?_score)")
# A boolean that is named after the request, as `parallel_tool_calls` is, configures that request.
_REQUEST_WORDS = _compile_words("prompt instruction system tool function")
_MEDIA_WORDS = _compile_words("image img photo picture pixel audio speech video jpg jpeg png wav")
_CONTENT_WORDS = _compile_words("""
    prompt instruction input question query context passage history system choice option hint
    response answer output completion reply solution target chosen rejected positive negative neg
    reasoning rationale thinking thought cot explanation tool function message conversation
""")
_METADATA_WORDS = _compile_words("""
    id idx index uid uuid guid key hash no nr number line row page section version revision
    url uri link path file filename date datetime time timestamp year created updated modified
    source origin dataset corpus subset split domain author annotator translator speaker model
    generator licen[cs]e copyright attribution lang language locale name title category topic
    subject genre type tag status level difficulty length len count size parse comment note remark
    description meta metadata info
""")
# Such a name describes other content, as `num_responses` and `original_question` do.
_METADATA_PREFIXES = ("n", "num", "original", "orig", "raw")
# In a WebDataset shard, a key ends with the extension of its member.
_MEMBER_EXTENSION = re.compile(r"(\.(txt|json|mp|npy|gz))+$")
# Matches text that is no metadata: a fraction, a boolean, 8 words, or 24 characters of a script
# without spaces. Both `re` and Arrow's RE2 evaluate it, so it spells out its character classes.
_PROSE_PATTERN = r"[ \n]([^ \n]+[ \n]+){6}[^ \n]" "|[\u0e00-\u109f\u3000-\u9fff]{24}"
CONTENT_PATTERN = (
    rf"^[+-]?[0-9]*\.[0-9]*[1-9][0-9]*$|^(true|True|TRUE|false|False|FALSE)$|{_PROSE_PATTERN}"
)
_CONTENT_REGEX = re.compile(CONTENT_PATTERN)
_PROSE_REGEX = re.compile(_PROSE_PATTERN)


def is_prose(text: str) -> bool:
    """Return whether `text` is at least as long as a short sentence."""
    return _PROSE_REGEX.search(text) is not None


def split_key_words(name: str) -> list[str]:
    """Return the words of the last key of the dotted `name`, in lower case."""
    key = _MEMBER_EXTENSION.sub("", name).rpartition(".")[2]
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)]


@lru_cache(4096)
def get_key_role(name: str) -> KeyRole:
    """Return the role that the last key of the dotted `name` suggests."""
    words = split_key_words(name)
    if not words:
        return KeyRole.UNKNOWN
    snake_name = "_".join(words)
    if _TECHNICAL_NAME.fullmatch(snake_name):
        return KeyRole.METADATA
    if _LABEL_WORDS.search(snake_name):
        return KeyRole.LABEL
    if _MEDIA_WORDS.search(snake_name):
        return KeyRole.MEDIA
    # The last word is the head of a compound: `prompt_id` is an id, and `model_answer` an answer.
    is_metadata = bool(_METADATA_WORDS.fullmatch(words[-1])) or words[0] in _METADATA_PREFIXES
    # A name such as `context_ids` is tokenized content.
    if _CONTENT_WORDS.search(snake_name) and (words[-1] == "ids" or not is_metadata):
        return KeyRole.CONTENT
    if is_metadata or words[-1] == "at":
        return KeyRole.METADATA
    return KeyRole.UNKNOWN


@lru_cache(4096)
def _is_request_setting(name: str) -> bool:
    """Return whether a boolean under `name` says how a prompt is formatted or sent."""
    words = split_key_words(name)
    # A predicate, such as `is_toxic_prompt`, classifies the sample.
    if len(words) < 2 or words[0] in ("is", "has") or not JUDGMENT_WORDS.isdisjoint(words):
        return False
    return bool(_REQUEST_WORDS.search("_".join(words)))


def find_ignore_matches(name: str, ignore: Iterable[str]) -> list[str]:
    """Return the items of `ignore` that are the dotted `name`, or consecutive keys of it."""
    delimited_name = f".{name.casefold()}."
    return [item for item in ignore if f".{item.casefold()}." in delimited_name]


def record_ignored_key(name: str, stats: ReadStats) -> None:
    """List the key with the dotted `name` as ignored, whatever its values are."""
    stats.matched_ignore.update(find_ignore_matches(name, stats.ignore))
    stats.add_ignored_keys([name])


def is_ignored_by_name(name: str, stats: ReadStats) -> bool:
    """Return whether the key with the dotted `name` is ignored whatever its values are."""
    if stats.ignores_all_keys or get_key_role(name) is KeyRole.METADATA:
        return True
    return bool(find_ignore_matches(name, stats.ignore))


def account_for_key(name: str, value: Any, stats: ReadStats) -> None:
    """List an unused key as ignored, or raise `ColumnError` if it may change what is learned.

    The caller adds the record's location to the error, and passes it to `stats.locate_profiles`.

    Args:
        name: The key, dotted if it is nested, as in `messages.loss_weight`.
        value: Its value in one record. A null or empty value never raises.
        stats: Holds the names of the `ignore` option, and receives the ignored key.
    """
    if not is_ignored_by_name(name, stats):
        role = _find_blocking_role(name, value, stats)
        if role is not None:
            raise ColumnError(
                f"the key {name!r} is not used, and may be {role.value}. It is {value!r:.60}.",
                remedy=suggest_ignoring([name], stats),
            )
    record_ignored_key(name, stats)


def format_ignore_option(*names: str) -> str:
    """Return a reference to the option that ignores the keys `names`, for an error message."""
    flags = " ".join(f"--ignore {shlex.quote(name)}" for name in names)
    return format_option("ignore", list(names), flag=flags)


def suggest_ignoring(names: Sequence[str], stats: ReadStats) -> str:
    """Return a sentence on how to omit the keys `names`."""
    pronoun = "it" if len(names) == 1 else "them"
    if not stats.has_ignore_option:
        return f"Remove {pronoun}."
    return f"To ignore {pronoun}, pass {format_ignore_option(*names)}."


def suggest_using_label(name: str) -> str:
    """Return a sentence with the options that use the label or score in the column `name`."""
    field_option = format_option("fields={NAME: COLUMN}", flag="--field NAME=COLUMN")
    where_option = format_option("Filters(where=...)", flag="--where")
    return (
        f"To use it, pass {format_option('label', name)}, filter by it with {where_option}, or "
        f"name every field with {field_option}."
    )


def _find_blocking_role(name: str, value: Any, stats: ReadStats) -> KeyRole | None:
    """Return why `value` of the key `name` is not metadata, or None if it is."""
    # A stack instead of recursion, since JSON may be nested arbitrarily deep.
    pending = [(name, value, get_key_role(name))]
    while pending:
        name, value, role = pending.pop()
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, list | tuple):
            pending += [(name, item, role) for item in value]
        elif isinstance(value, Mapping):
            for key, item in value.items():
                child_name = f"{name}.{key}"
                if find_ignore_matches(child_name, stats.ignore):
                    record_ignored_key(child_name, stats)
                elif role is KeyRole.UNKNOWN:
                    pending.append((child_name, item, get_key_role(child_name)))
                else:
                    pending.append((child_name, item, role))
        elif _is_missing(value) or role is KeyRole.METADATA:
            continue
        elif role is KeyRole.UNKNOWN and _is_metadata_value(value):
            _add_to_profile(name, value, stats)
        elif not (role is KeyRole.CONTENT and _is_boolean(value) and _is_request_setting(name)):
            return role
    return None


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas marks a missing value with NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_boolean(value: Any) -> bool:
    # A table holds a boolean as text.
    return isinstance(value, bool | str) and str(value).lower() in ("true", "false")


def _is_metadata_value(value: Any) -> bool:
    if isinstance(value, str):
        return not _CONTENT_REGEX.search(value)
    if isinstance(value, float):
        return value.is_integer()
    return not isinstance(value, bool | bytes)


def _add_to_profile(name: str, value: Any, stats: ReadStats) -> None:
    # pandas stores integers as floats if some are missing.
    if isinstance(value, float):
        value = int(value)
    profile = stats.get_key_profile(name)
    profile.add_values([value], 1)
    if not profile.location:
        stats.unlocated_profiles.append(profile)


def check_ignore_matched(stats: ReadStats) -> None:
    """Raise if an item of the `ignore` option matched no unused key of a complete pass."""
    for name in stats.ignore:
        if name not in stats.matched_ignore:
            ignored_names = ", ".join(sorted(stats.ignored_keys)[:40]) or "none"
            raise OptionError(
                f"{format_option('ignore')} names {name!r}, but no record has such an unused key.",
                remedy=f"Correct it or remove it. The unused keys are: {ignored_names}.",
            )
