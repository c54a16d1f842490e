"""Inference and conversion of column types, for all formats: text, ids or numbers."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.schema import LABEL, PROMPT, SOURCE, TARGET, find_sides
from shardstream.ingest.arrow_types import is_list_array, is_text_list, to_plain_array
from shardstream.ingest.context import FieldTypes, ReadContext
from shardstream.ingest.inference.column_names import is_often_class
from shardstream.ingest.inference.ids import check_ids, parse_ids
from shardstream.ingest.inference.list_columns import (
    check_not_text_list,
    check_sides_not_id_lists,
    check_sides_not_messages,
    parse_id_lists,
)
from shardstream.ingest.inference.mapping import (
    ALPACA_INPUT,
    format_fields_option,
    format_type_option,
)
from shardstream.ingest.inference.padding import remove_padding
from shardstream.ingest.inference.retrieval import (
    accepts_positive_list,
    normalize_retrieval_records,
)
from shardstream.ingest.lines import DECODE_ERROR_MARKER
from shardstream.ingest.profiles import DecimalProfile
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError, ReadStats
from shardstream.ingest.strings import is_blank
from shardstream.ingest.unused_keys import KeyRole, get_key_role

# Inference rejects leading zeros, so that a code such as 007 remains a string.
INTEGER_PATTERN = r"^[+-]?(0|[1-9]\d{0,17})$"
NUMBER_PATTERN = r"^[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
TYPES = ("int", "float", "string")
_MISSING_NUMBER_PATTERN = r"(?i)^(|na|n/a|nan|null|none|-)$"


def infer_types(records: Records, context: ReadContext) -> None:
    """Infer from untyped `records` the type of each non-side field that has none in `context`."""
    if not records.is_untyped:
        return
    mapping = context.mapping
    types = context.types
    for field, values in records.columns.items():
        if field not in mapping.fields or mapping.is_side(field) or values.type != pa.string():
            continue
        if field not in types.scalar_types and field not in types.text_fields:
            cells = pc.utf8_trim_whitespace(values).filter(pc.invert(_find_blank_rows(records)))
            types.scalar_types[field] = _infer_scalar_type(cells)
            # A column that is named like a score or a weight holds no ids.
            roles = {get_key_role(field), get_key_role(mapping.fields[field])}
            if types.scalar_types[field] == "float" and KeyRole.LABEL not in roles:
                types.possible_id_fields.add(field)
        if field in types.possible_id_fields:
            _profile_decimals(field, records, context.stats)


def _profile_decimals(field: str, records: Records, stats: ReadStats) -> None:
    """Record whether a trailing zero may be significant, as in the section numbers 1.9 and 1.10."""
    cells = pc.utf8_trim_whitespace(records.columns[field])
    is_decimal = pc.match_substring_regex(cells, r"^\d+\.\d+$")
    if not is_decimal.true_count:
        return
    integer_lengths = pc.add(pc.find_substring(cells, "."), 1)
    digit_counts = pc.subtract(pc.binary_length(cells), integer_lengths)
    profile = DecimalProfile(pc.min(digit_counts.filter(is_decimal)).as_py())
    padded_counts = pc.if_else(pc.and_(is_decimal, pc.ends_with(cells, "0")), digit_counts, 0)
    max_count = pc.max(padded_counts).as_py()
    if max_count:
        row = padded_counts.index(max_count).as_py()
        profile.padded_text = cells[row].as_py()
        profile.location = records.locations.for_field(field)(row)
    stats.add_decimal_profile(field, profile)


def _count_matches(values: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(values, pattern).true_count)


def _infer_scalar_type(cells: pa.Array) -> str:
    is_missing = pc.match_substring_regex(cells, _MISSING_NUMBER_PATTERN)
    present_cells = cells.filter(pc.invert(is_missing))
    if not len(present_cells):
        return "string"
    # Only a float can represent a missing value, so all cells must be integers.
    if _count_matches(cells, INTEGER_PATTERN) == len(cells):
        return "int"
    # Long identifiers would lose digits as floats.
    if _count_matches(present_cells, r"^[+-]?\d{16,}$"):
        return "string"
    # If most cells are decimals, any other cell is an error, which the conversion reports.
    are_scores = 2 * _count_matches(present_cells, r"^[+-]?\d*[.,]\d+$") > len(present_cells)
    if are_scores or _count_matches(present_cells, NUMBER_PATTERN) == len(present_cells):
        return "float"
    return "string"


def _is_numeric_text(values: pa.Array) -> bool:
    if not pa.types.is_string(values.type):
        return False
    return not pc.match_substring_regex(values, NUMBER_PATTERN).false_count


def check_inferred_sides(records: Records, context: ReadContext) -> None:
    """Raise if the first run of inferred sides is lists of ids, or has a `target` of numbers."""
    mapping = context.mapping
    if context.types.are_sides_checked or mapping.is_explicit:
        return
    check_sides_not_id_lists(records, context)
    column = mapping.fields.get(TARGET, "")
    has_numeric_target = is_often_class(column) and _is_numeric_text(records.columns[TARGET])
    if has_numeric_target and not _is_numeric_text(records.columns[SOURCE]):
        source_column = mapping.fields[SOURCE]
        label_option = format_fields_option({SOURCE: source_column}, label=column)
        text_option = format_fields_option({SOURCE: source_column, TARGET: column})
        raise ColumnError(
            f"{column} holds numbers.",
            location=records.locations(0),
            remedy=f"If they are classes or scores, pass {label_option}. If they are text, pass "
            f"{text_option}",
        )
    context.types.are_sides_checked = True


def convert_types(records: Records, context: ReadContext) -> Records:
    """Return `records` in the types of `context`, with nulls made empty and ids validated."""
    mapping = context.mapping
    types = context.types
    records = parse_id_lists(records, context)
    locations = records.locations
    columns = {
        field: _normalize_column(field, values, types, locations)
        for field, values in records.columns.items()
    }
    if context.stats.max_bad_fraction is not None:
        _check_no_decode_errors(columns, locations)
    check_sides_not_messages(records.with_columns(columns), context)
    if ALPACA_INPUT in columns:
        _merge_alpaca_input(columns)

    for field, values in columns.items():
        is_string = pa.types.is_string(values.type)
        if field == LABEL and mapping.has_inferred_score:
            columns[field] = _convert_scores(values, records)
        # Any other inferred `label` is KTO's flag. The `label` option is not in `fields`.
        elif field == LABEL and field in mapping.fields and not mapping.is_explicit:
            columns[field] = _convert_boolean_labels(values, locations)
        elif field in types.scalar_types:
            columns[field] = _convert_scalars(field, types.scalar_types[field], values, records)
        elif context.options.ids and mapping.is_side(field) and is_string:
            columns[field] = parse_ids(values, locations.for_field(field))
        # After a field has had text, its numbers in later records are text too.
        is_undeclared_string = is_string and field not in types.scalar_types
        if is_undeclared_string and pc.max(pc.binary_length(values[:100])).as_py():
            types.text_fields.add(field)
        is_list = is_list_array(columns[field])
        was_list = types.is_list.setdefault(field, is_list)
        if is_list != was_list or (is_list and field == LABEL):
            raise InputError(
                f"{field} has the type {values.type} here, which is invalid. "
                "A field holds lists in all records or in none, and a label never does.",
                location=locations(0),
            )

    normalized_records = normalize_retrieval_records(records.with_columns(columns), mapping)
    # Ids are validated last, since -100 is valid as padding.
    unpadded_records = remove_padding(normalized_records, context)
    for field, values in unpadded_records.columns.items():
        is_target_list = field == TARGET and is_text_list(values)
        if is_target_list and accepts_positive_list(unpadded_records, mapping):
            continue
        # `parse_ids` has validated the ids that were text.
        is_parsed = field in records.columns and pa.types.is_string(records.columns[field].type)
        if not is_parsed and _should_be_ids(field, values):
            check_not_text_list(field, unpadded_records, mapping)
            check_ids(values, locations.for_field(field))
    return unpadded_records


def _merge_alpaca_input(columns: dict[str, pa.Array]) -> None:
    """Append Alpaca's `input` to each instruction, and remove it from `columns`."""
    inputs = columns.pop(ALPACA_INPUT).cast(pa.string())
    field = SOURCE if SOURCE in columns else PROMPT
    joined = pc.binary_join_element_wise(columns[field], inputs, "\n\n")
    columns[field] = pc.if_else(is_blank(inputs), columns[field], joined)


def _convert_scores(values: pa.Array, records: Records) -> pa.Array:
    scores = _convert_scalars(LABEL, "float", values, records)
    row = pc.and_not(pc.is_nan(scores), _find_blank_rows(records)).index(True).as_py()
    if row >= 0:
        raise InputError(
            "the score is missing. Add one, or remove the row.", location=records.locations(row)
        )
    return scores


def _convert_boolean_labels(values: pa.Array, locations: RowLocations) -> pa.Array:
    """Return KTO's labels as 1 for a good answer, and 0 for a bad one."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(values.cast(pa.string())))
    # The true values have the odd indices.
    indices = pc.index_in(texts, pa.array(["0", "1", "false", "true"]))
    if indices.null_count:
        row = indices.is_null().index(True).as_py()
        raise ColumnError(
            f"{LABEL} is {values[row].as_py()!r:.60}, and not true or false.",
            location=locations(row),
            remedy=f"If it is a class or a score, pass {format_option('label', LABEL)}.",
        )
    return pc.bit_wise_and(indices, 1).cast(pa.int64())


def _check_no_decode_errors(columns: dict[str, pa.Array], locations: RowLocations) -> None:
    for field, values in columns.items():
        if pa.types.is_string(values.type):
            row = pc.match_substring_regex(values, DECODE_ERROR_MARKER).index(True).as_py()
            if row >= 0:
                raise InputError(
                    "a byte is not in the file's encoding.",
                    location=locations.for_field(field)(row),
                )


def _normalize_column(
    field: str, values: pa.Array, types: FieldTypes, locations: RowLocations
) -> pa.Array:
    """Return a plain array whose text has the type `string`, with null text and lists as empty."""
    try:
        values = to_plain_array(values)
        is_scalar_side = field in (SOURCE, TARGET) and not pa.types.is_nested(values.type)
        # A run of only nulls has no type, so it takes that of the earlier runs.
        if pa.types.is_null(values.type):
            values = values.cast(pa.list_(pa.int64()) if types.is_list.get(field) else pa.string())
        elif is_scalar_side or values.type in (pa.large_string(), pa.string_view()):
            values = values.cast(pa.string())
    except pa.ArrowException as error:
        # Arrow does not report the row.
        location = locations(0)
        if len(values) > 1:
            location += " or soon after"
        raise InputError(
            f"{field} holds {values.type} that is not text ({error}).",
            location=location,
            remedy="Store the column as strings.",
        ) from None
    if values.null_count and pa.types.is_string(values.type):
        return pc.fill_null(values, "")
    if values.null_count and is_list_array(values):
        return pc.fill_null(values, pa.scalar([], values.type))
    return values


def _convert_scalars(field: str, type_name: str, values: pa.Array, records: Records) -> pa.Array:
    """Convert `values` to `type_name`, which is one of `TYPES`. A missing float becomes NaN."""
    if type_name != "string" and pa.types.is_string(values.type):
        return _parse_numbers(field, type_name, values, records)
    try:
        if type_name == "string":
            return values.cast(pa.string()).fill_null("")
        if type_name == "int":
            return values.cast("int64")
        return values.cast("float64", safe=False).fill_null(float("nan"))
    except pa.ArrowException:
        raise ColumnError(
            f"{field} holds {values.type}, and not {type_name}.",
            location=f"{records.locations(0)} or soon after",
        ) from None


def _parse_numbers(field: str, type_name: str, values: pa.Array, records: Records) -> pa.Array:
    cells = pc.utf8_trim_whitespace(values)
    if type_name == "float":
        is_missing = pc.match_substring_regex(cells, _MISSING_NUMBER_PATTERN)
        placeholder = "nan"
        pattern = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
    else:
        # Any value will do for a blank row, which is later dropped as empty.
        is_missing = _find_blank_rows(records)
        placeholder = "0"
        pattern = r"^[+-]?\d{1,18}$"
    cells = pc.if_else(is_missing, placeholder, cells)
    row = pc.or_(pc.match_substring_regex(cells, pattern), is_missing).index(False).as_py()
    if row < 0:
        return pc.ascii_ltrim(cells, "+").cast(f"{type_name}64")

    cell = cells[row : row + 1]
    is_float = _count_matches(cell, f"{NUMBER_PATTERN}|{_MISSING_NUMBER_PATTERN}") > 0
    type_option = format_type_option(field, "float" if is_float else "string")
    comma_hint = ""
    if _count_matches(cell, r"^-?\d+,\d+$"):
        comma_hint = " (a decimal comma must be a point)"
    # A valid number shows that the column's type is wrong, so the record must not be skipped.
    error_type = ColumnError if is_float or comma_hint else InputError
    raise error_type(
        f"{field} is {cell[0].as_py()!r:.60}, and it is read as {type_name}{comma_hint}.",
        location=records.locations.for_field(field)(row),
        remedy=f"To store it as it is, pass {type_option}.",
    )


def _find_blank_rows(records: Records) -> pa.Array:
    """Return for each row whether all of its text sides are blank."""
    sides = [records.columns[field] for field in find_sides(records.columns)]
    blank_masks = [is_blank(values) for values in sides if pa.types.is_string(values.type)]
    if not blank_masks:
        return pa.repeat(False, len(records))
    return reduce(pc.and_, blank_masks)


def _should_be_ids(field: str, values: pa.Array) -> bool:
    if not is_list_array(values):
        return False
    item_type = values.type.value_type
    if pa.types.is_integer(item_type):
        return True
    # Other fields may be lists of floats, and a side may be a nested float array.
    return field in (SOURCE, TARGET) and not pa.types.is_nested(item_type)
