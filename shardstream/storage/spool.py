"""Arrays that grow with a dataset, in unnamed temporary files that are mapped into memory."""

import mmap
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

from shardstream.format.pages import release_pages
from shardstream.ragged import Array

# Smaller arrays stay in memory.
MIN_SPOOLED_BYTES = 2**24
_COPY_ITEMS = 2**21


class Spool:
    """Concatenates flat arrays. Without a writable temporary directory, it does so in memory."""

    def __init__(self) -> None:
        # The file has the first `_written_count` items, as `_dtype`. `_parts` follow them.
        self._file: IO[bytes] | None = None
        self._dtype: np.dtype[Any] = np.dtype(bool)
        self._written_count = 0
        self._parts: list[Array] = []
        self._pending_bytes = 0
        self._can_write = True

    def append(self, part: Array) -> None:
        """Add `part`, which must not change afterwards."""
        self._parts.append(part)
        self._pending_bytes += part.nbytes
        if self._can_write and self._pending_bytes >= MIN_SPOOLED_BYTES:
            self._flush()

    def finish(self) -> Array:
        """Return all parts in their common dtype. The result may be read-only."""
        if self._can_write and self._file:
            self._flush()
        self._map_file()
        if len(self._parts) == 1:
            return self._parts[0]
        return np.concatenate(self._parts)

    def _flush(self) -> None:
        dtype = np.result_type(self._dtype, *{part.dtype for part in self._parts})
        if dtype != self._dtype:
            # The items that have been written are widened in a new file.
            self._map_file()
            self._dtype = dtype
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for part in self._parts:
                for start in range(0, len(part), _COPY_ITEMS):
                    items = np.ascontiguousarray(part[start : start + _COPY_ITEMS], dtype)
                    self._file.write(items.data)
                    release_pages(part)
            self._file.flush()
        except OSError:
            self._can_write = False
            return
        self._written_count += sum(map(len, self._parts))
        self._parts = []
        self._pending_bytes = 0

    def _map_file(self) -> None:
        """Close the file, and make its items the first of `_parts`."""
        if not self._file:
            return
        if self._written_count:
            size_bytes = self._written_count * self._dtype.itemsize
            # The mapping keeps the file alive, so it needs no descriptor of its own.
            mapping = mmap.mmap(
                self._file.fileno(), size_bytes, access=mmap.ACCESS_READ, trackfd=False
            )
            self._parts.insert(0, np.frombuffer(mapping, self._dtype))
        # Closing repeats a write that has failed.
        with suppress(OSError):
            self._file.close()
        self._file = None
        self._written_count = 0


def spool_array(values: Array) -> Array:
    """Return `values`, or if they are large a mapped copy."""
    spool = Spool()
    spool.append(values)
    return spool.finish()


def concatenate_chunks(chunks: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    """Return, by name, the concatenation of the arrays in `chunks`."""
    spools: dict[str, Spool] = defaultdict(Spool)
    for chunk in chunks:
        for name, values in chunk.items():
            spools[name].append(values)
    return {name: spool.finish() for name, spool in spools.items()}
