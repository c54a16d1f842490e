"""Column access that the writers of all formats share."""

import re
from collections.abc import Iterator

import pyarrow as pa

from shardstream.errors import OptionError

Tables = Iterator[pa.Table]

# The name of a tar member has 100 bytes, which include the sample's key and the extension.
_MAX_NAME_BYTES = 80


def is_id_array(values: pa.Array) -> bool:
    """Return whether each row of `values` is a list of integers."""
    return pa.types.is_list(values.type) and bool(pa.types.is_integer(values.type.value_type))


def is_list_of_texts(values: pa.Array) -> bool:
    """Return whether each row of `values` is a list of strings, or of lists of ids."""
    return values.type in (pa.list_(pa.string()), pa.list_(pa.list_(pa.int64())))


def iterate_columns(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    """Yield the name and the contiguous values of each column of `table`."""
    return ((name, table[name].combine_chunks()) for name in table.column_names)


def validate_file_name(name: str) -> str:
    """Return the field name `name`, or raise if it is unsafe as part of a file name."""
    if not re.fullmatch(r"[\w.+ -]+", name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise OptionError(f"The field {name!r} cannot name a file. Export to .jsonl or .parquet.")
    return name
