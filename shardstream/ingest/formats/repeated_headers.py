"""Finds the rows that repeat a table's header, as concatenating files leaves them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.ingest.rows import RowLocations
from shardstream.ingest.stats import ColumnError
from shardstream.ragged import Array

# The key under which the manifest counts such rows.
REPEATED_HEADER = "repeating the header"
# A later file's byte order mark precedes its header, so its first cell keeps any quotes.
_TRIMMED_CHARACTERS = ' "\ufeff'
_MAX_TRIMMED_BYTES = 8


def find_repeated_headers(rows: pa.Array, header: Sequence[str], locations: RowLocations) -> Array:
    """Return the indices of the `rows` that equal `header`. Every row must have its width.

    Raises:
        ColumnError: A row has the header's names in another order, as the later rows then would.
    """
    names = [cell.strip(_TRIMMED_CHARACTERS) for cell in header]
    cells = rows.flatten()
    # Lengths rule out most rows without reading their text.
    max_length = max(len(name.encode()) for name in names) + _MAX_TRIMMED_BYTES
    cell_lengths = pc.binary_length(cells).to_numpy().reshape(len(rows), len(names))
    indices = np.flatnonzero((cell_lengths <= max_length).all(axis=1))
    for column_index in range(len(names)):
        trimmed = pc.utf8_trim(cells.take(indices * len(names) + column_index), _TRIMMED_CHARACTERS)
        is_name = pc.is_in(trimmed, pa.array(names, pa.string()))
        indices = indices[is_name.to_numpy(zero_copy_only=False)]

    header_indices = []
    for index in indices.tolist():
        row = [cell.strip(_TRIMMED_CHARACTERS) for cell in rows[index].as_py()]
        if row == names:
            header_indices.append(index)
        elif sorted(row) == sorted(names):
            raise ColumnError(
                f"the header {names!r:.200} is repeated in another order.",
                location=locations(index),
                remedy="Split the file there, and pass both parts.",
            )
    return np.array(header_indices, np.int64)
