"""Lists where a field needs text or ids: ids in a table's cells, several texts, or messages."""

import shlex

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.schema import INPUT_IDS, SOURCE, TARGET
from shardstream.ingest.arrow_types import is_text_list
from shardstream.ingest.chat import SIDES_AS_PARTS, has_messages
from shardstream.ingest.context import ReadContext
from shardstream.ingest.inference.ids import parse_ids
from shardstream.ingest.inference.mapping import (
    ALPACA_INPUT,
    PART_PREFIX,
    ColumnMapping,
    format_fields_option,
)
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError

# As Python, JSON or NumPy prints a list of integers. A blank cell is an empty list.
_ID_LIST_PATTERN = r"^\s*(\[\s*(-?\d{1,18}([\s,]+-?\d{1,18})*)?\s*\]\s*)?$"
# Selects the few texts that are worth parsing as a list of messages.
_MESSAGES_PATTERN = r"""(?s)^\s*\[\s*\{.*["'](role|from)["']\s*:"""


def parse_id_lists(records: Records, context: ReadContext) -> Records:
    """Convert cells such as `[5, 6]` to lists, if the options or the columns say they are ids."""
    mapping = context.mapping
    has_input_ids = records.is_untyped and INPUT_IDS in mapping.fields.values()
    if mapping.has_chats or not (context.options.ids or has_input_ids):
        return records
    columns = dict(records.columns)
    for field, values in records.columns.items():
        # The masks that are merged into a side have the part prefix.
        is_mask = field.startswith(PART_PREFIX) and field != ALPACA_INPUT
        if values.type != pa.string() or not (is_mask or mapping.is_side(field)):
            continue
        locations = records.locations.for_field(field)
        if pc.starts_with(values, "[").true_count:
            columns[field] = _parse_cells(values, locations)
        elif is_mask and context.options.ids:
            columns[field] = parse_ids(values, locations)
    return records.with_columns(columns)


def _parse_cells(cells: pa.Array, locations: RowLocations) -> pa.Array:
    row = pc.match_substring_regex(cells, _ID_LIST_PATTERN).index(False).as_py()
    if row >= 0:
        raise InputError(
            f"{cells[row].as_py()!r:.60} is not a list of ids such as [5, 6].",
            location=locations(row),
            remedy="Correct it. If it has '...', save the table from lists instead of arrays.",
        )
    numbers = pc.ascii_trim(pc.replace_substring(cells, ",", " "), "[] \t\r\n\f")
    # Splitting an empty string would give one empty item.
    numbers = pc.if_else(pc.equal(numbers, ""), None, numbers)
    lists = pc.ascii_split_whitespace(numbers).cast(pa.list_(pa.int64()))
    return lists.fill_null(pa.scalar([], lists.type))


def check_sides_not_id_lists(records: Records, context: ReadContext) -> None:
    """Raise if the inferred sides of a table would be read as text, but seem to be ids."""
    mapping = context.mapping
    if mapping.is_explicit or not records.is_untyped or SOURCE not in records.columns:
        return
    sides = [records.columns[side] for side in (SOURCE, TARGET) if side in records.columns]
    is_named_ids = mapping.fields.get(SOURCE) == INPUT_IDS and sides[0].type == pa.string()
    if not (is_named_ids or all(map(_has_only_id_lists, sides))):
        return
    raise ColumnError(
        f"{mapping.fields[SOURCE]} may hold ids, such as {sides[0][0].as_py()!r:.60}.",
        location=records.locations(0),
        remedy=f"If they are ids, pass {format_option('ids', True)}. If they are text, pass "
        f"{format_fields_option(mapping.fields)}",
    )


def _has_only_id_lists(values: pa.Array) -> bool:
    # Testing the first cell keeps the pattern away from ordinary text.
    if values.type != pa.string() or not str(values[0].as_py()).startswith("["):
        return False
    return not pc.match_substring_regex(values, _ID_LIST_PATTERN).false_count


def check_sides_not_messages(records: Records, context: ReadContext) -> None:
    """Raise if an inferred side holds serialized messages, which would be tokenized as text."""
    mapping = context.mapping
    if mapping.is_explicit or mapping.has_chats or context.stats.ignores_all_keys:
        return
    sides = {field: column for field, column in mapping.fields.items() if mapping.is_side(field)}
    for field, column in sides.items():
        values = records.columns.get(field)
        if values is None or values.type != pa.string():
            continue
        for row in pc.indices_nonzero(pc.match_substring_regex(values, _MESSAGES_PATTERN)).tolist():
            if has_messages(values[row].as_py()):
                raise InputError(
                    f"{column} holds messages, {values[row].as_py()!r:.60}, and is read as text.",
                    location=records.locations(row),
                    remedy=f"To render them as a chat, pass {_format_chat_option(sides)}. To "
                    f"tokenize the text, pass {format_fields_option(mapping.fields)}.",
                )


def _format_chat_option(sides: dict[str, str]) -> str:
    """Return a reference to the option that reads the columns of `sides` as a conversation."""
    parts = {SIDES_AS_PARTS.get(field, field): column for field, column in sides.items()}
    if len(sides) == 1:
        return format_option("chat", *sides.values())
    return format_option(
        f"chat={parts!r}",
        flag=" ".join(f"--chat {part}={shlex.quote(column)}" for part, column in parts.items()),
    )


def check_not_text_list(field: str, records: Records, mapping: ColumnMapping) -> None:
    """Raise if the side `field` holds lists of strings, and name the option that picks one."""
    values = records.columns[field]
    if not is_text_list(values):
        return
    row = pc.greater(pc.list_value_length(values), 0).index(True).as_py()
    if row < 0:
        return
    column = mapping.fields[field]
    option = format_fields_option({**mapping.fields, field: f"{column}.1"})
    raise ColumnError(
        f"{column} is a list of texts, {values[row].as_py()!r:.60}, and {field} takes one.",
        location=records.locations(row),
        remedy=f"To read the first of each list, pass {option}",
    )
