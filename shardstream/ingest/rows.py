"""The output of every format's reader: runs of records, with their locations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardstream.ragged import Array

RUN_ROWS = 8192
# The fields that `line_numbers=True` adds.
FILE = "file"
LINE = "line"
# The columns in which locations reach a writer that lists dropped records. They are not fields.
LOCATION_FILE = "\0file"
LOCATION_LINE = "\0line"
LOCATION_COLUMNS = (LOCATION_FILE, LOCATION_LINE)


@dataclass(frozen=True)
class RowLocations:
    """The origin of each row of a run. Calling it with a row index formats that row's location.

    Attributes:
        name: The name of the file.
        unit: What `numbers` counts, such as "line" or "row".
        numbers: The 1-based number of each row in its file.
        keys: The key of each row, if the format has keys. Messages show them instead of numbers.
        file_names: The file of each field, for parallel files.
    """

    name: str
    unit: str
    numbers: Array
    keys: Sequence[str] = ()
    file_names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_range(cls, name: str, unit: str, offset: int, count: int) -> Self:
        """Return the locations of `count` consecutive rows that follow `offset` earlier rows."""
        return cls(name, unit, np.arange(offset + 1, offset + 1 + count))

    def __call__(self, row: int) -> str:
        if self.keys:
            return f"{self.name}, {self.unit} {self.keys[row]}"
        return f"{self.name}, {self.unit} {self.numbers[row]:,}"

    def for_field(self, field: str) -> Self:
        """Return the same locations in the file that `field` is read from."""
        return replace(self, name=self.file_names.get(field, self.name))

    def take(self, rows: Array) -> Self:
        """Return the locations at the indices `rows`."""
        keys = [self.keys[row] for row in rows] if self.keys else ()
        return replace(self, numbers=self.numbers[rows], keys=keys)


@dataclass(frozen=True)
class Records:
    """A run of consecutive records.

    Attributes:
        columns: The values of each field.
        locations: The origin of each record.
        has_chats: The conversations are already validated and serialized as JSON.
        is_untyped: The format stores every value as text, including numbers.
        classes: The class names that the file declares for its integer labels.
    """

    columns: dict[str, pa.Array]
    locations: RowLocations
    has_chats: bool = False
    is_untyped: bool = False
    classes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.locations.numbers)

    def take(self, rows: Array) -> Self:
        """Return the records at the indices `rows`."""
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return replace(self, columns=columns, locations=self.locations.take(rows))

    def with_location_columns(self) -> Self:
        """Return a copy that also has the `LOCATION_COLUMNS`."""
        locations = {
            LOCATION_FILE: pa.repeat(self.locations.name, len(self)),
            LOCATION_LINE: pa.array(self.locations.numbers),
        }
        return self.with_columns(self.columns | locations)

    def with_columns(self, columns: dict[str, Any]) -> Self:
        """Return a copy in which `columns` replaces all columns."""
        return replace(self, columns=columns)
