"""Normalization of ids as training scripts save them: padded, masked, and with -100 as labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.block import Column
from shardstream.format.schema import IGNORE_INDEX, INPUT_IDS, LOSS_MASK, SOURCE, TARGET
from shardstream.ingest.context import ReadContext
from shardstream.ingest.inference.mapping import ATTENTION_MASK, PART_PREFIX
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.stats import ColumnError
from shardstream.ragged import Array, compute_offsets

# These columns have one value for each input id, so the attention mask applies to them too.
_PER_TOKEN_COLUMNS = (
    "token_type_ids",
    "position_ids",
    "special_tokens_mask",
    "assistant_masks",
    "completion_mask",
)


def _to_id_column(values: pa.Array | None) -> Column | None:
    """Return `values` as a column, or None unless it has lists of integers or booleans."""
    if values is None:
        return None
    item_type = getattr(values.type, "value_type", pa.null())
    if not (pa.types.is_integer(item_type) or pa.types.is_boolean(item_type)):
        return None
    items = values.flatten()
    if items.null_count:
        return None  # `check_ids` reports the null
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    return Column(items.to_numpy(zero_copy_only=False), lengths)


def _to_list_array(ids: Column) -> pa.Array:
    return pa.LargeListArray.from_arrays(ids.bounds, ids.values)


def _filter_tokens(ids: Column, keep_mask: Array) -> Column:
    return Column(ids.values[keep_mask], np.diff(compute_offsets(keep_mask)[ids.bounds]))


def _strip_trailing_id(ids: Column, pad_id: int) -> Column:
    # A token is kept if a non-padding token occurs at or after it in its row.
    non_pad_offsets = compute_offsets(ids.values != pad_id)
    row_end_offsets = np.repeat(non_pad_offsets[ids.bounds[1:]], np.diff(ids.bounds))
    return _filter_tokens(ids, non_pad_offsets[:-1] < row_end_offsets)


def _get_last_ids(ids: Column) -> Array:
    """Return the last id of each non-empty row."""
    row_ends = ids.bounds[1:][np.diff(ids.bounds) > 0]
    return np.asarray(ids.values[row_ends - 1])


def remove_padding(records: Records, context: ReadContext) -> Records:
    """Apply the attention mask, strip pad ids, and derive a loss mask from causal `labels`."""
    mapping = context.mapping
    state = context.padding
    columns = dict(records.columns)
    attention_mask = _to_id_column(columns.pop(ATTENTION_MASK, None))
    if LOSS_MASK in mapping.fields:
        columns[LOSS_MASK] = _merge_loss_masks(columns, records.locations)
    if context.options.padding == "keep":
        return records.with_columns(columns)

    id_columns = {}
    for field, values in columns.items():
        if field in mapping.fields:
            ids = _to_id_column(values)
            if ids:
                id_columns[field] = ids
    updated = _apply_attention_mask(id_columns, attention_mask, records.locations, context)
    if state.is_causal:
        # `updated` replaces both sides with `input_ids` and `loss_mask`.
        del columns[SOURCE], columns[TARGET]
    else:
        for field, ids in id_columns.items():
            if field in updated or not mapping.is_side(field):
                continue
            # A side that the mask does not cover may end in any of these padding values.
            for pad_id in (IGNORE_INDEX, state.pad_id, context.options.padding):
                if isinstance(pad_id, int) and (_get_last_ids(ids) == pad_id).any():
                    ids = _strip_trailing_id(ids, pad_id)
                    updated[field] = ids
    columns |= {field: _to_list_array(ids) for field, ids in updated.items()}
    return records.with_columns(columns)


def _merge_loss_masks(columns: dict[str, pa.Array], locations: RowLocations) -> pa.Array:
    """Remove the additional masks from `columns`, and return the intersection of all masks."""
    values = columns[LOSS_MASK]
    if pa.types.is_floating(getattr(values.type, "value_type", pa.null())):
        items = values.flatten()
        index = pc.is_in(items, pa.array([0.0, 1.0])).index(False).as_py()
        if index >= 0:
            raise InputError(
                f"{LOSS_MASK} must contain only 0 and 1, got {items[index]}. "
                "Store weights under another name.",
                location=locations(pc.list_parent_indices(values)[index].as_py()),
            )
        values = values.cast(pa.large_list(pa.uint8()))
    for field in [field for field in columns if field.startswith(PART_PREFIX)]:
        name = field.removeprefix(PART_PREFIX)
        mask = _to_id_column(values)
        other_mask = _to_id_column(columns.pop(field))
        if not (mask and other_mask):
            raise InputError(f"{name} is not a list of ids. Correct it.", location=locations(0))
        _check_lengths(mask, other_mask, name, locations)
        masked_value = IGNORE_INDEX if name == "labels" else 0
        merged = (mask.values * (other_mask.values != masked_value)).astype(np.uint8)
        values = _to_list_array(Column(merged, mask.lengths))
    return values


def _apply_attention_mask(
    id_columns: dict[str, Column],
    attention_mask: Column | None,
    locations: RowLocations,
    context: ReadContext,
) -> dict[str, Column]:
    """Return the columns that the mask changes, and update `context.padding`."""
    mapping = context.mapping
    state = context.padding
    input_field = next((name for name, column in mapping.fields.items() if column == INPUT_IDS), "")
    ids = id_columns.get(input_field)
    if not ids:
        if state.is_causal:
            raise InputError(
                f"{INPUT_IDS} is not a list of ids. Correct it.", location=locations(0)
            )
        return {}
    if attention_mask:
        _check_lengths(ids, attention_mask, "attention_mask", locations)
        keep_mask = attention_mask.values != 0
    else:
        keep_mask = np.ones(len(ids.values), bool)

    # A target that the user named is always a side, even if it repeats the input.
    labels = None if mapping.is_explicit else id_columns.get(TARGET)
    # The first run decides, so that all samples of a corpus have the same fields.
    if state.is_causal is None:
        state.is_causal = bool(labels and _match_causal_labels(labels, ids, keep_mask).all())
    if state.is_causal:
        return _convert_causal_labels(labels, ids, keep_mask, locations)
    if keep_mask.all():
        return {}

    unpadded_ids = _filter_tokens(ids, keep_mask)
    # The target has no mask, so it is stripped of the same pad id, unless that is also the EOS id.
    pad_id = int(ids.values[keep_mask.argmin()])
    if state.pad_id is None and pad_id not in _get_last_ids(unpadded_ids):
        state.pad_id = pad_id
    updated = {input_field: unpadded_ids}
    for name, values in id_columns.items():
        if name == LOSS_MASK or mapping.fields[name] in _PER_TOKEN_COLUMNS:
            _check_lengths(ids, values, name, locations)
            updated[name] = _filter_tokens(values, keep_mask)
    return updated


def _convert_causal_labels(
    labels: Column | None, ids: Column, keep_mask: Array, locations: RowLocations
) -> dict[str, Column]:
    """Return `input_ids` and `loss_mask`. Raise unless `labels` is `ids` with some ignored."""
    invalid_row = 0
    if labels:
        is_match = _match_causal_labels(labels, ids, keep_mask)
        if is_match.all():
            loss_mask = Column((labels.values != IGNORE_INDEX).astype(np.uint8), ids.lengths)
            return {
                INPUT_IDS: _filter_tokens(ids, keep_mask),
                LOSS_MASK: _filter_tokens(loss_mask, keep_mask),
            }
        invalid_row = int(is_match.argmin())
    raise InputError(
        f"labels is not {INPUT_IDS} with some ids set to -100, as it is in the first records. "
        "Correct it.",
        location=locations(invalid_row),
    )


def _check_lengths(ids: Column, other: Column, name: str, locations: RowLocations) -> None:
    is_mismatch = np.diff(ids.bounds) != np.diff(other.bounds)
    if is_mismatch.any():
        raise InputError(
            f"{name} is not as long as {INPUT_IDS}. Correct it.",
            location=locations(int(is_mismatch.argmax())),
        )


def _match_causal_labels(labels: Column, ids: Column, keep_mask: Array) -> Array:
    """Return for each row whether its labels equal its ids, apart from ignored and masked ones."""
    has_equal_length = np.diff(ids.bounds) == np.diff(labels.bounds)
    if not has_equal_length.all():
        return np.asarray(has_equal_length)
    is_different = (labels.values != ids.values) & (labels.values != IGNORE_INDEX) & keep_mask
    return np.asarray(np.diff(compute_offsets(is_different)[ids.bounds]) == 0)


def check_not_padded(records: Records, context: ReadContext) -> None:
    """Raise if the first run of `records` appears padded, and the `padding` option is not set."""
    if context.options.padding is not None or context.padding.is_checked:
        return
    for field, values in records.columns.items():
        if field == LOSS_MASK or not context.mapping.is_side(field):
            continue
        pad_id = _detect_pad_id(_to_id_column(values))
        if pad_id is not None:
            raise ColumnError(
                f"many rows of {field} end in several of the id {pad_id}, which looks like "
                "padding.",
                location=records.locations.for_field(field).name,
                remedy=f"Pass {format_option('padding', pad_id)} to remove it, or "
                f"{format_option('padding', 'keep')}.",
            )
    context.padding.is_checked = True


def _detect_pad_id(ids: Column | None) -> int | None:
    if not ids:
        return None
    lengths = np.diff(ids.bounds)
    row_ends = ids.bounds[1:][lengths > 2]
    last_ids = ids.values[row_ends - 1]
    first_ids = ids.values[row_ends - lengths[lengths > 2]]
    # A row appears padded if it ends with a repeated id, and does not also start with it.
    repeated_ids = last_ids[(last_ids == ids.values[row_ends - 2]) & (last_ids != first_ids)]
    if not len(repeated_ids):
        return None
    candidates, counts = np.unique(repeated_ids, return_counts=True)
    pad_id = int(candidates[counts.argmax()])
    is_common = 5 * counts.max() >= len(ids)
    # 0 and 1 are the usual pad ids. Any other id is only suspect if all rows are equally long.
    if is_common and (pad_id < 2 or (len(ids) > 1 and np.ptp(lengths) == 0)):
        return pad_id
    return None
