"""The values of `length(field)` in a `Source`'s condition."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from shardstream.condition import Condition
from shardstream.errors import OptionError
from shardstream.ragged import Array
from shardstream.sources.view import View


def read_length_columns(view: View, condition: Condition) -> Iterator[dict[str, Array]]:
    """Yield, for each shard, the value of each `length(...)` term for all its stored samples.

    The lengths of tokens and arrays come from the footers. Those have only the byte count of a
    string, so its characters are counted in the blocks.
    """
    string_terms = {}
    sequence_terms = {}
    for term, name in condition.length_fields.items():
        field = view.schema.get(name)
        if not field or not field.has_lengths:
            raise OptionError(
                f"{term} needs {name!r} as tokens, an array or a string, and "
                f"{view.directory.name} holds {view.schema.describe()}."
            )
        if field.kind == "string":
            string_terms[term] = name
        else:
            sequence_terms[term] = name

    footers = view.read_footers()
    string_columns = view.read_scalars(list(string_terms.values()))
    for first_block, stop_block in pairwise(view.stored.first_blocks.tolist()):
        columns = {}
        if sequence_terms:
            _, footer = next(footers)
            # A view's footer has only the selected samples. The result is unused for the others.
            is_selected = view.get_selection(first_block, stop_block)
            for term, name in sequence_terms.items():
                columns[term] = np.zeros(len(is_selected), np.int64)
                columns[term][is_selected] = footer.lengths[name]
        if string_terms:
            strings = next(string_columns)
            for term, name in string_terms.items():
                columns[term] = np.fromiter(map(_count_characters, strings[name]), np.int64)
        yield columns


def _count_characters(value: str | Iterable[str]) -> int:
    """Return the length of a string or, as for tokens, that of a list's longest item."""
    if isinstance(value, str):
        return len(value)
    return max(map(len, value), default=0)
