"""Assembly of conversations from columns.

`assemble_chats` is the only entry point, for files, tables and the samples of a `Writer`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardstream.errors import InputError, format_option
from shardstream.format.schema import CHOSEN, LABEL, PROMPT, REJECTED, SOURCE, TARGET, is_preference
from shardstream.ingest.chat.builder import (
    COMPLETION,
    FUNCTIONS,
    HISTORY,
    PLACEHOLDER,
    REASONING,
    ConversationBuilder,
)
from shardstream.ingest.chat.conversation import (
    ASSISTANT,
    MESSAGES,
    SYSTEM,
    TEMPLATE_KWARGS,
    TOOLS,
    USER,
    Conversation,
)
from shardstream.ingest.chat.messages import REASONING_KEYS
from shardstream.ingest.chat.values import decode_arrow_values, is_nan
from shardstream.ingest.stats import ColumnError, ReadStats

# The parts that any conversation takes from the columns of the same names, if they exist.
CONTEXT_PARTS = (SYSTEM, TOOLS, FUNCTIONS, TEMPLATE_KWARGS)
# The parts of a conversation that a column can contain.
PARTS = (MESSAGES, PROMPT, COMPLETION, CHOSEN, REJECTED, HISTORY, REASONING, *CONTEXT_PARTS)
SIDES_AS_PARTS = {SOURCE: PROMPT, TARGET: COMPLETION}
# The usual names of a column with the answer to a list of messages, and of one with KTO's label.
ANSWER_KEYS = (COMPLETION, "response", "output")
KTO_LABEL_KEYS = (LABEL, "kto_tag")
_KTO_LABEL_TEXTS = ("true", "false", "0", "1")


def find_placeholders(template: str) -> list[str]:
    """Return the columns that `template` refers to."""
    return [column for _, column in PLACEHOLDER.findall(template) if column]


def find_chat_parts(names: Collection[str]) -> dict[str, str]:
    """Return the part of a conversation that each field of a `Writer`'s sample holds."""
    parts = {name: name for name in names if name in PARTS}
    if not (MESSAGES in names or COMPLETION in names or is_preference(names)):
        if SIDES_AS_PARTS.keys() <= {*names}:
            parts |= SIDES_AS_PARTS
        elif PROMPT not in names or CHOSEN in names or REJECTED in names:
            return {}
    if is_preference(names):
        # A preference has two answers, so these remain ordinary fields.
        return {name: part for name, part in parts.items() if part not in (COMPLETION, REASONING)}
    for part, synonyms in ((COMPLETION, ANSWER_KEYS), (REASONING, REASONING_KEYS)):
        name = next((name for name in synonyms if name in names), None)
        if name and part not in parts.values():
            parts[name] = part
    return parts


def assemble_chats(
    columns: Mapping[str, Any],
    parts: Mapping[str, str],
    locate: Callable[[int], str],
    *,
    stats: ReadStats | None = None,
    to_list: Callable[[Any], Sequence[Any]] = list,
    templates: Mapping[str, str] | None = None,
    column_names: Mapping[str, str] | None = None,
    has_class_label: bool = False,
) -> tuple[dict[str, pa.Array], dict[str, Any]]:
    """Return the normalized conversations as JSON, and the columns that are no part of them.

    The conversations are the field `messages`, or the fields `chosen` and `rejected`.

    Args:
        columns: The values of some records, by field.
        parts: By field, one of `PARTS`, or `{name}` for a column that `templates` refer to.
        locate: Returns the location of a row, for an error.
        stats: Has the `ignore` option of a corpus, and lists the ignored keys of messages.
        to_list: Converts a column that is no Arrow array to one Python value for each record.
        templates: By role, the text of a turn.
        column_names: By field, the name in the input. By default, it is the field's name.
        has_class_label: Whether integers in the field `label` are classes, and not KTO's flags.
    """
    other_columns = {name: column for name, column in columns.items() if name not in parts}
    if not parts:
        return {}, other_columns
    stats = stats or ReadStats(has_ignore_option=False)
    # A corpus has already mapped its columns to fields. The samples of a `Writer` have not.
    label_key = next((key for key in KTO_LABEL_KEYS if key in other_columns), None)
    if column_names is None and label_key and label_key != LABEL:
        other_columns[LABEL] = other_columns.pop(label_key)
    part_values = {part: _get_values(columns[name], to_list) for name, part in parts.items()}
    kto_labels = None
    if LABEL in other_columns:
        labels = _get_values(other_columns[LABEL], to_list)
        kto_labels = [_format_kto_label(label, has_class_label) for label in labels]
    part_names = {part: (column_names or {}).get(name, name) for name, part in parts.items()}
    rows = _serialize_rows(part_values, part_names, kto_labels, locate, templates or {}, stats)
    names = [MESSAGES]
    if CHOSEN in part_values:
        names = [CHOSEN, REJECTED]
    chats = {
        name: pa.array([row[index] for row in rows], pa.string())
        for index, name in enumerate(names)
    }
    return chats, other_columns


def _get_values(column: Any, to_list: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return decode_arrow_values(column)
    return to_list(column)


def _format_kto_label(label: Any, has_class_label: bool) -> str:
    """Return `label` in lower case if its type is one that KTO's labels have, and otherwise ""."""
    # The label's type is not converted yet, so it may still be the text of a table's cell.
    text = str(label).strip().lower()
    is_integer = text.removeprefix("-").isdecimal()
    if text in ("true", "false") or (is_integer and not has_class_label):
        return text
    return ""


def _make_class_label_error(label: str) -> ColumnError:
    return ColumnError(
        f"{LABEL} is {label:.60}, so it is not KTO's, but samples with 0 or 1 would learn only "
        "their last answer.",
        remedy=f"Store it under another name, or read it from a corpus with "
        f"{format_option('label=COLUMN', flag='--label COLUMN')}.",
    )


def _serialize_rows(
    columns: Mapping[str, Sequence[Any]],
    column_names: Mapping[str, str],
    kto_labels: Sequence[str] | None,
    locate: Callable[[int], str],
    templates: Mapping[str, str],
    stats: ReadStats,
) -> list[list[bytes]]:
    """Return the JSON of each row's conversation, or of the two sides of its preference."""
    rows = []
    # Most records are already normalized, and are serialized without copying their messages.
    has_fast_path = next(iter(columns)) == MESSAGES and CHOSEN not in columns and not templates
    has_only_prompts = next(iter(columns)) == PROMPT and columns.keys() <= {PROMPT, *CONTEXT_PARTS}
    has_prompt_fast_path = has_only_prompts and not templates
    for row, values in enumerate(zip(*columns.values(), strict=True)):
        label = kto_labels[row] if kto_labels else ""
        has_kto_label = bool(label)
        try:
            is_plain = (
                has_fast_path and _is_normalized(values[0], ASSISTANT) and _are_absent(values[1:])
            )
            # With one answer, a label judges the whole conversation.
            if is_plain and not (has_kto_label and len(values[0]) > 2):
                rows.append([Conversation(values[0]).serialize()])
                continue
            if has_prompt_fast_path and _is_normalized(values[0], USER) and _are_absent(values[1:]):
                rows.append([Conversation(values[0], prompt=len(values[0])).serialize()])
                continue
            # pandas marks a missing value with NaN.
            record = {
                part: None if is_nan(value) else value
                for part, value in zip(columns, values, strict=True)
            }
            builder = ConversationBuilder(record, column_names, stats)
            chats = builder.build(templates, has_kto_label)
            # One sample cannot show whether 0 and 1 are classes. Another integer does, which
            # matters only if a label changes the mask.
            if has_kto_label and label not in _KTO_LABEL_TEXTS:
                builder = ConversationBuilder(record, column_names, stats)
                if chats != builder.build(templates, has_kto_label=False):
                    raise _make_class_label_error(label)
            rows.append([chat.serialize() for chat in chats])
            stats.locate_profiles(locate, row)
        except InputError as error:
            raise error.with_location(locate(row)) from None
        # Normalization indexes the values without validating them, so any malformed structure
        # raises one of these errors.
        except AttributeError, LookupError, RecursionError, TypeError, ValueError:
            present_values = {
                column_names[part]: value
                for part, value in zip(columns, values, strict=True)
                if value is not None
            }
            displayed_value = present_values if len(present_values) > 1 else values[0]
            raise InputError(
                f"the conversation is {displayed_value!r:.120}, where a list such as "
                '[{"role": "user", "content": "Hi"}, ...] belongs.',
                location=locate(row),
                remedy="Correct it.",
            ) from None
    return rows


def _are_absent(values: Sequence[Any]) -> bool:
    for value in values:
        if value is not None and not (isinstance(value, str | list) and not value):
            return False
    return True


def _is_normalized(messages: Any, last_role: str) -> bool:
    """Return whether a value needs no change: texts with known roles, up to `last_role`."""
    if type(messages) is not list or not messages:
        return False
    for message in messages:
        is_text = (
            type(message) is dict and len(message) == 2 and type(message.get("content")) is str
        )
        if not (is_text and message.get("role") in (USER, ASSISTANT, SYSTEM)):
            return False
    return bool(message["role"] == last_role and message["content"].strip())
