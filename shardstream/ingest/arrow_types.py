"""Conversion of Arrow's alternative encodings to plain arrays."""

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.ragged import compute_offsets


def to_plain_array(values: pa.Array) -> pa.Array:
    """Return `values` without dictionary, run-end or list-view encoding."""
    if isinstance(values, pa.DictionaryArray):
        return to_plain_array(values.dictionary_decode())
    if isinstance(values, pa.RunEndEncodedArray):
        return to_plain_array(pc.run_end_decode(values))
    if isinstance(values, pa.ListViewArray | pa.LargeListViewArray):
        # The rows of a list view may overlap or be out of order, so its offsets are unusable.
        bounds = compute_offsets(values.value_lengths().fill_null(0).to_numpy())
        null_mask = values.is_null() if values.null_count else None
        return pa.LargeListArray.from_arrays(bounds, values.flatten(), mask=null_mask)
    return values


def is_text_list(values: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether each row of the plain array `values` is a list of strings."""
    string_types = (pa.string(), pa.large_string(), pa.string_view())
    return is_list_array(values) and values.type.value_type in string_types


def is_list_array(values: pa.Array) -> bool:
    """Return whether the plain array `values` has one of Arrow's list types."""
    return hasattr(values.type, "value_type")
