"""Validation of the arguments of `Corpus`, which become a `ReadContext`."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardstream.errors import OptionError, check_choice, format_option, validate_int
from shardstream.format.schema import CHOSEN, LABEL, PROMPT, REJECTED, SOURCE, TARGET, is_preference
from shardstream.ingest.chat import (
    COMPLETION,
    CONTEXT_PARTS,
    HISTORY,
    MESSAGES,
    PARTS,
    REASONING,
    SIDES_AS_PARTS,
    SYSTEM,
    USER,
    find_placeholders,
)
from shardstream.ingest.context import FieldTypes, Padding, ReadOptions
from shardstream.ingest.inference.mapping import PART_PREFIX, ColumnMapping
from shardstream.ingest.inference.type_inference import TYPES
from shardstream.ingest.rows import FILE, LINE
from shardstream.ingest.stats import DEFAULT_MAX_BAD_FRACTION

type ChatColumns = str | int | Sequence[str] | Mapping[str, str | int] | None

_TURN_OPTIONS = f"{format_option('user')} and {format_option('assistant')}"


def build_mapping(
    fields: Mapping[str, Any] | None,
    label: Any,
    chat: ChatColumns = None,
    turns: Mapping[str, str | None] | None = None,
    ignore: str | Iterable[str] = (),
) -> ColumnMapping:
    """Return the columns that the user named. `turns` has the template of each role, or None."""
    if not isinstance(fields, Mapping | None):
        raise OptionError(f'fields maps fields to columns, as in {{"src": "de"}}, not {fields!r}.')
    fields = fields or {}
    if label is not None:
        if LABEL in fields:
            raise OptionError(f"A field is named {LABEL!r}, as the label is.", remedy="Rename it.")
        label = str(label)

    templates = {role: text for role, text in (turns or {}).items() if text is not None}
    parts = _parse_chat_columns(chat)
    has_question = USER in templates or PART_PREFIX + PROMPT in parts or MESSAGES in parts
    _check_has_question(parts, templates, has_question)
    placeholders = {column for text in templates.values() for column in find_placeholders(text)}
    # A column that a template refers to is read as the part `{name}`.
    template_columns = {f"{PART_PREFIX}{{{column}}}": column for column in sorted(placeholders)}
    optional_columns = {}
    # User and assistant templates define the conversation, so their columns are required. With
    # only a system template, the other columns may still have to be inferred.
    if templates.keys() - {SYSTEM}:
        parts |= template_columns
        if not parts:
            raise OptionError(
                f"{_TURN_OPTIONS} name no column.", remedy="Name one as in '{question}'."
            )
    else:
        optional_columns = template_columns
        if templates and fields and not parts:
            parts = _convert_sides_to_parts(fields)
            fields = {}

    columns = {name: str(column) for name, column in {**parts, **fields}.items()}
    mapping = ColumnMapping(
        columns,
        label=label,
        is_explicit=bool(columns),
        has_chats=bool(parts),
        optional_columns=optional_columns,
        templates=templates,
        ignore=(ignore,) if isinstance(ignore, str) else tuple(map(str, ignore)),
    )
    for column in mapping.all_columns.values():
        if mapping.is_ignored(column):
            raise OptionError(
                f"The column {column!r} is both selected and named by {format_option('ignore')}."
            )
    if not parts:
        return mapping
    # A conversation also uses the context columns with their usual names, if the file has them.
    context_parts = list(CONTEXT_PARTS)
    if PART_PREFIX + CHOSEN in parts and not has_question:
        context_parts.append(PROMPT)
    return mapping.with_optional_columns({PART_PREFIX + part: part for part in context_parts})


def _parse_chat_columns(chat: ChatColumns) -> dict[str, Any]:
    """Return the column of each part of a conversation, by field."""
    columns: Mapping[str, Any]
    if chat is None:
        columns = {}
    elif isinstance(chat, str | int):
        columns = {MESSAGES: chat}
    elif isinstance(chat, Mapping):
        columns = chat
    elif len(chat) == 1:
        columns = {MESSAGES: chat[0]}
    else:
        columns = {column: column for column in chat}

    # `chosen` and `rejected` are only valid together, and replace `completion` and `reasoning`.
    invalid_parts = {CHOSEN, REJECTED}
    if is_preference(columns):
        invalid_parts = {COMPLETION, REASONING}
    if columns.keys() - {*PARTS} or columns.keys() & invalid_parts:
        example = format_option(
            "chat={'chosen': COLUMN, 'rejected': COLUMN}",
            flag="--chat chosen=COLUMN --chat rejected=COLUMN",
        )
        raise OptionError(
            f"The columns {list(columns)} make neither one conversation nor a preference.",
            remedy=f"Say what each is, as in {example}, by {', '.join(PARTS)}.",
        )
    field_names = {part: PART_PREFIX + part for part in PARTS} | {MESSAGES: MESSAGES}
    return {field_names[part]: column for part, column in columns.items()}


def _check_has_question(
    parts: Mapping[str, Any], templates: Mapping[str, str], has_question: bool
) -> None:
    is_conversation = parts or templates.keys() - {SYSTEM}
    # The parts other than these may hold whole conversations.
    context_parts = (HISTORY, REASONING, *CONTEXT_PARTS)
    message_parts = parts.keys() - {PART_PREFIX + part for part in context_parts}
    if is_conversation and not (message_parts or has_question):
        raise OptionError(
            "A conversation needs a message of the user.",
            remedy=f"Pass {format_option('user')}, or {format_option('chat')}.",
        )


def _convert_sides_to_parts(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A system template turns a pair into a conversation."""
    if not {SOURCE, TARGET} <= fields.keys():
        raise OptionError(
            f"{format_option('system')} goes with {format_option('chat')}, or with {_TURN_OPTIONS}."
        )
    new_names = {side: PART_PREFIX + part for side, part in SIDES_AS_PARTS.items()}
    return {new_names.get(name, name): column for name, column in fields.items()}


def build_field_types(
    types: Mapping[str, str] | None, fields: Mapping[str, Any] | None
) -> FieldTypes:
    """Return the declared `types`, each of which must name a non-side field of `fields`."""
    scalar_types = dict(types or {})
    for name, type_name in scalar_types.items():
        check_choice(f"The type of {name}", type_name, TYPES)
        if name not in (fields or ()) or name in (SOURCE, TARGET):
            raise OptionError(
                f"A type is given for {name!r}, which is not a field beside the sides."
            )
    return FieldTypes(scalar_types)


def build_read_options(
    mapping: ColumnMapping,
    *,
    encoding: str | None,
    ids: bool,
    labels: Iterable[str] | None,
    padding: Padding,
    skip_bad: bool | float,
    line_numbers: bool,
) -> ReadOptions:
    """Return the options that parallel files and records have in common."""
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)  # rejects non-text codecs
    except LookupError:
        raise OptionError(
            f"{encoding!r} is not an encoding.", remedy="Try utf-16 or cp1252."
        ) from None
    classes = None
    if labels is not None:
        classes = [str(label) for label in labels]
        if not mapping.has_label or isinstance(labels, str) or len({*classes}) != len(classes):
            raise OptionError("labels must list distinct classes, and needs label, their column.")
    if padding not in (None, "keep"):
        validate_int("padding", padding, 0)
    if not 0 <= skip_bad <= 1:
        raise OptionError(f"The fraction of bad records must be in [0, 1], got {skip_bad!r}.")
    if line_numbers and {FILE, LINE} & mapping.fields.keys():
        raise OptionError(
            f"Line numbers become the fields {FILE} and {LINE}.",
            remedy="Rename the fields with those names.",
        )
    # False and 0 disable skipping. True is tested by identity, since it equals the fraction 1.
    max_bad_fraction = skip_bad or None
    if skip_bad is True:
        max_bad_fraction = DEFAULT_MAX_BAD_FRACTION
    return ReadOptions(
        encoding=encoding,
        ids=ids,
        classes=classes,
        padding=padding,
        line_numbers=line_numbers,
        max_bad_fraction=max_bad_fraction,
    )


def add_table_options(
    options: ReadOptions,
    *,
    delimiter: str | None,
    quoted: bool | None,
    skip_rows: int,
    sheet: str | None,
) -> ReadOptions:
    """Return `options` with those of TSV, CSV and spreadsheets."""
    if delimiter is not None and (not delimiter or {*delimiter} & {*'\r\n"'}):
        raise OptionError(f"The delimiter cannot be {delimiter!r}.", remedy="Name another.")
    if quoted and len(delimiter or "") > 1:
        raise OptionError("Quoted cells need a delimiter of one character.")
    skip_rows = validate_int("skip_rows", skip_rows, 0)
    return replace(options, delimiter=delimiter, quoted=quoted, skip_rows=skip_rows, sheet=sheet)
