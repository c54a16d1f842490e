"""Converts the values that a user gives for an added field to checked columns."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.encode.columns import convert_array, infer_array_field, infer_value_field
from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.block import Column
from shardstream.format.schema import Field
from shardstream.format.values import build_field_column, infer_field, make_value_error
from shardstream.ingest.strings import column_to_strings
from shardstream.ragged import Array, compute_offsets, concatenate_ranges, downcast_unsigned
from shardstream.text.tokenizer import Tokenizer

# One value for each sample.
type Values = Array | pa.Array | pa.ChunkedArray | list[Any]


def normalize_values(name: str, values: Any) -> Values:
    """Return `values`, a tensor, an array or any other iterable, in a form that can be sliced."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    values = _convert_tensor(values)
    is_ordered = isinstance(values, Iterable) and not isinstance(values, Mapping | Set)
    if not is_ordered or isinstance(values, str | bytes) or getattr(values, "ndim", 1) == 0:
        raise InputError(
            f"Field {name!r} needs one value for each sample, got {values!r:.60}.",
            remedy="Pass a list, an array or a tensor.",
        )
    if isinstance(values, np.ma.MaskedArray):
        # A masked value becomes None, which is reported as an error.
        return list(values.tolist())
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.kind in "biuf":
            return values
    values = list(values)
    if values and hasattr(values[0], "detach"):
        return list(map(_convert_tensor, values))
    return values


def _convert_tensor(value: Any) -> Any:
    # An `isinstance` test would import torch.
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and not str(tensor.dtype).startswith("torch.float"):
        # NumPy has no bfloat16.
        tensor = tensor.float()
    return tensor.numpy()


def infer_added_field(name: str, values: Values, first_index: int) -> Field:
    """Return the field that stores `values`, which are not empty."""
    if isinstance(values, pa.ChunkedArray):
        values = next(chunk for chunk in values.chunks if len(chunk))
    if isinstance(values, pa.Array):
        return infer_array_field(name, values, first_index)
    if isinstance(values, np.ndarray):
        values = list(values[:1])
    elif any(isinstance(value, np.floating) for value in values):
        return Field(name, "float")
    # The second call raises an error that shows the value.
    return infer_field(name, values) or infer_value_field(name, values[0], first_index)


def convert_values(field: Field, values: Values, first_index: int) -> Column:
    """Return `values` as a column of `field`. Errors number them from `first_index`."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.Array):
        column = convert_array(field, values, first_index)
    elif isinstance(values, np.ndarray) and _is_number_array(field, values):
        return Column(values)
    else:
        column = build_field_column(field, [{field.name: row} for row in values], first_index)
    if field.labels and not np.isin(column.values, np.arange(len(field.labels))).all():
        row = int(np.isin(column.values, np.arange(len(field.labels))).argmin())
        raise make_value_error(field, first_index + row, f"is {column.values[row]}")
    if field.kind == "tokens":
        return Column(downcast_unsigned(column.values), column.lengths)
    return column


def _is_number_array(field: Field, values: Array) -> bool:
    if field.has_lengths or field.labels or values.ndim != 1:
        return False
    return bool(np.can_cast(values.dtype, np.float64 if field.kind == "float" else np.int64))


class TokenRows:
    """Converts text, or rows that a model has generated, to the stored ids of a token field.

    Args:
        like: The field whose tokenizer and special tokens the new one gets.
        name: The name of the new field.
        tokenizer: The tokenizer of `like`, if it has one.
    """

    def __init__(self, like: Field, name: str, tokenizer: Tokenizer | None) -> None:
        # A tag belongs to the Source that added it, and is not stored.
        prefix = like.prefix[: len(like.prefix) - len(like.tag)]
        self.field = replace(like, name=name, prefix=prefix, tag=(), is_list=False, is_added=False)
        self._like = like
        self._tokenizer = tokenizer
        self._pad_id = like.pad_id
        start_ids = {like.eos_id, *like.suffix}
        if tokenizer:
            # Without a padding token, a field's `pad_id` is 0, which may be a word.
            if like.pad_id not in tokenizer.get_special_tokens().values():
                self._pad_id = None
            if like.added_count:
                start_ids.add(tokenizer.get_role_id("bos"))
        self._start_ids = np.array(list(start_ids - {None, *like.prefix[:1]}), np.int64)
        self._end_id = like.suffix[0] if like.suffix else like.eos_id

    def convert(self, values: Values, first_index: int) -> Column:
        """Return `values`, which are strings or rows of ids, as a column of `field`."""
        name = self.field.name
        if infer_added_field(name, values, first_index).kind == "string":
            return self._tokenize(convert_values(Field(name, "string"), values, first_index))
        if getattr(values[0], "dtype", None) == np.bool_:
            raise InputError(
                f"Field {name!r} holds rows of booleans, which are not tokens. To store them "
                f"unchanged, end its name with 'mask', or pass like={{{name!r}: None}}."
            )
        if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "iu":
            column = Column(values.ravel(), np.full(len(values), values.shape[1]))
        else:
            if isinstance(values, list):
                values = list(map(_remove_negative_ids, values))
            column = convert_values(self.field, values, first_index)
        return self._strip_rows(column)

    def _tokenize(self, texts: Column) -> Column:
        field = self.field
        if not self._tokenizer or self._tokenizer.kind == "vocabulary":
            # A vocabulary's splitter is not stored.
            raise OptionError(
                f"The dataset does not store how to tokenize text as {self._like.name!r}.",
                remedy=f"Give {field.name!r} as ids, or omit {format_option('like')}.",
            )
        column = self._tokenizer.encode(column_to_strings(texts))
        if not field.added_count:
            # The ids of such a field are stored with their special tokens.
            column = column.wrap_rows(*self._tokenizer.get_affixes())
        return Column(downcast_unsigned(column.values), column.lengths)

    def _strip_rows(self, column: Column) -> Column:
        """Remove padding, a decoder's start token, the prefix, and all from the first EOS on."""
        ids = np.append(column.values.astype(np.int64), -1)
        starts = column.bounds[:-1]
        stops = column.bounds[1:]

        def find_next(is_match: Array, starts: Array) -> Array:
            positions = np.append(np.flatnonzero(is_match), len(ids))
            return np.asarray(np.minimum(positions[positions.searchsorted(starts)], stops))

        # Labels are padded with a negative id.
        is_padding = (ids < 0) | (ids == self._pad_id)
        starts = find_next(~is_padding, starts)
        # BART's and NLLB's decoders start with EOS.
        starts = starts + ((starts < stops) & np.isin(ids[starts], self._start_ids))
        # A model may generate a tag without the rest of the prefix.
        for prefix in (self.field.prefix, self._like.tag):
            has_prefix = stops - starts >= len(prefix)
            for offset, token_id in enumerate(prefix):
                has_prefix &= ids.take(starts + offset, mode="clip") == token_id
            starts = starts + len(prefix) * has_prefix

        ends = find_next(ids == self._end_id, starts)
        # A row without EOS ends after its last id that is no padding.
        id_positions = np.append(-1, np.flatnonzero(~is_padding))
        unpadded_ends = id_positions[id_positions.searchsorted(ends) - 1] + 1
        ends = np.where(ends < stops, ends, np.maximum(unpadded_ends, starts))
        is_kept = np.zeros(len(ids), bool)
        is_kept[concatenate_ranges(starts, ends - starts)] = True
        is_kept &= ids >= 0
        lengths = np.diff(compute_offsets(is_kept)[column.bounds])
        stripped = Column(downcast_unsigned(ids[is_kept]), lengths)
        if self._end_id is None or self.field.suffix:
            return stripped
        # Readers add no EOS to this field, so it is stored.
        return stripped.wrap_rows((), (self._end_id,))


def _remove_negative_ids(row: Any) -> Any:
    """Return `row` without the padding of labels. Anything but a row of ids is left to fail."""
    ids = np.asarray(row)
    if ids.ndim == 1 and ids.dtype.kind == "i":
        return ids[ids >= 0]
    return row


def has_token_settings(field: Field) -> bool:
    """Return whether the added `field` was stored through `TokenRows`."""
    return field.kind == "tokens" and field != Field(field.name, "tokens")


def make_token_rows(
    name: str, like: Field | None, like_name: str, load_tokenizer: Callable[[Field], Tokenizer]
) -> TokenRows:
    """Return the converter of the field `name`. Raise unless `like` is a token field."""
    if not like or like.kind != "tokens":
        raise OptionError(
            f"{format_option('like')} gives {name!r} the special tokens of {like_name!r}, which "
            "is not a token field of the dataset."
        )
    return TokenRows(like, name, load_tokenizer(like) if like.tokenizer else None)
