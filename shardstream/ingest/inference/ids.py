"""Parsing and validation of pre-tokenized input: lines of integers, and lists of integers."""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import InputError, format_option
from shardstream.format.block import Column
from shardstream.format.schema import IGNORE_INDEX, MAX_ID
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import downcast_unsigned, split_by_total

# Small enough that the temporary arrays stay in the CPU cache.
_RUN_BYTES = 2**17


def _make_id_error(location: str, value: object, hint: str = "", remedy: str = "") -> InputError:
    return InputError(
        f"{value!r:.40} is not an id. Ids are integers in [0, {MAX_ID}]{hint}.",
        location=location,
        remedy=remedy,
    )


def parse_ids(lines: pa.Array, locate: Callable[[int], str]) -> pa.Array:
    """Return a list of ids for each line.

    Args:
        lines: Strings of integers that are separated by spaces or tabs.
        locate: Returns the location of a row, for an error.
    """
    # A trailing space separates the last number of a line from the first of the next.
    text = strings_to_column(pc.binary_join_element_wise(lines, "", " "))
    runs = pairwise(split_by_total(np.diff(text.bounds), _RUN_BYTES).tolist())
    try:
        ids = Column.join([_parse_run(text.slice(start, stop)) for start, stop in runs])
    except OverflowError, ValueError:
        raise _make_parse_error(lines, locate) from None
    return pa.LargeListArray.from_arrays(ids.bounds, ids.values)


def _parse_run(lines: Column) -> Column:
    """Parse lines that end in a space, eight digits at a time: several times faster than Arrow."""
    text = lines.values
    # The margins, of 1 byte before and 8 after, give each number two edges and a full 8-byte load.
    digits = np.full(len(text) + 9, 255, np.uint8)
    np.subtract(text, ord("0"), out=digits[1:-8])
    is_digit = digits < 10
    other_count = len(text) - np.count_nonzero(is_digit) - np.count_nonzero(text == ord(" "))
    if other_count and other_count != np.count_nonzero(text == ord("\t")):
        raise ValueError
    edges = np.flatnonzero(is_digit[1:] != is_digit[:-1])
    starts = edges[::2].copy()
    digit_counts = edges[1::2] - starts
    # Load the 8 bytes at the start of each number, from a view with a stride of 1 byte.
    numbers = np.ndarray(len(text), "V8", digits.data, 1, (1,))[starts].view("<u8")
    # Shift out the bytes after the number. Then combine adjacent groups of 1, 2 and 4 digits.
    numbers <<= (64 - 8 * digit_counts).view(np.uint64)
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        numbers *= np.uint64(1 + (10 ** (bits // 8) << bits))
        numbers >>= np.uint64(bits)
        numbers &= np.uint64(mask)
    # Numbers with more than 8 digits are rare, so Python parses them.
    if digit_counts.max(initial=0) > 8:
        for index in np.flatnonzero(digit_counts > 8):
            word = text[starts[index] : starts[index] + digit_counts[index]].tobytes()
            numbers[index] = np.int64(int(word.lstrip(b"0") or 0))
    return Column(downcast_unsigned(numbers), np.diff(starts.searchsorted(lines.bounds)))


def _make_parse_error(lines: pa.Array, locate: Callable[[int], str]) -> InputError:
    """Return the error for the first word of `lines` that is not an id."""
    row, word = next(
        (row, word)
        for row, line in enumerate(lines.to_pylist())
        for word in re.findall(r"[^ \t]+", line)
        if not re.fullmatch(r"0*[0-9]{1,19}", word) or int(word.lstrip("0") or 0) > MAX_ID
    )
    remedy = f"For text, pass {format_option('tokenizer')} instead of {format_option('ids', True)}."
    return _make_id_error(locate(row), word, ", separated by spaces", remedy)


def check_ids(lists: pa.Array, locate: Callable[[int], str]) -> None:
    """Raise unless `lists` contains only ids. `locate` returns the location of a row."""
    items = lists.flatten()
    if pa.types.is_integer(items.type):
        is_invalid = pc.fill_null(pc.less(items.cast(pa.int64(), safe=False), 0), True)
    elif pa.types.is_floating(items.type):
        # One fraction converts its entire column to floats, so report that value if there is one.
        is_invalid = pc.fill_null(pc.not_equal(items, pc.floor(items)), True)
        if not pc.any(is_invalid).as_py():
            is_invalid = items.is_valid()
    else:
        is_invalid = pa.array(np.full(len(items), not pa.types.is_boolean(items.type)))
    index = is_invalid.index(True).as_py()
    if index < 0:
        return
    row_ends = pc.list_value_length(lists).to_numpy().cumsum()
    location = locate(int(row_ends.searchsorted(index, "right")))
    value = items[index].as_py()
    # This value usually occurs in most rows, so skipping them would lose the data.
    if value == IGNORE_INDEX:
        raise ColumnError(
            "-100 is not an id.",
            location=location,
            remedy="It is read only at the end of a side or, with no "
            f"{format_option('fields', flag='--field')}, in labels that repeat input_ids. "
            "Replace it, or omit the column.",
        )
    raise _make_id_error(location, value)
