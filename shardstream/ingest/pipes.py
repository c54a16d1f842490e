"""Pipes that are read in lockstep, and that one program may fill in any order."""

import io
import select
import tempfile
from collections.abc import Buffer
from typing import IO

_CHUNK_BYTES = 2**20
_MEMORY_BYTES = 2**23
_STALL_SECONDS = 1.0


class PipeGroup:
    """Pipes that are buffered while the consumer waits for any one of them.

    A program that writes to several pipes blocks as soon as one is full. A plain read of another
    would then deadlock, because its data never comes.
    """

    def __init__(self) -> None:
        self._readers: list[PipeReader] = []
        self._max_buffered_bytes = _MEMORY_BYTES

    def add_pipe(self, file: io.BufferedReader) -> PipeReader:
        reader = PipeReader(file, self)
        self._readers.append(reader)
        return reader

    def wait_for_data(self, reader: PipeReader) -> None:
        """Block until `reader` has buffered data or is at its end."""
        while not (reader.buffered_bytes or reader.is_at_end):
            active = [other for other in self._readers if not (other.is_at_end or other.closed)]
            polled = [other for other in active if other.buffered_bytes < self._max_buffered_bytes]
            timeout = None if len(polled) == len(active) else _STALL_SECONDS
            ready = select.select(polled, [], [], timeout)[0]
            # The limit throttles a fast producer beside a slow one. A stall suggests that
            # there is only one producer, and that it is blocked on a throttled pipe.
            if not ready:
                self._max_buffered_bytes *= 2
            for other in ready:
                other.buffer_chunk()


class PipeReader(io.RawIOBase):
    """One pipe of a group. Its buffer is a FIFO queue, which spills to temporary files."""

    def __init__(self, file: io.BufferedReader, group: PipeGroup) -> None:
        self.buffered_bytes = 0
        self.is_at_end = False
        self._file = file
        self._group = group
        # One file is read while the other is appended to, so consumed data is freed.
        self._head = _create_spool()
        self._tail = _create_spool()

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return True

    def buffer_chunk(self) -> None:
        """Read from the pipe, which must be ready."""
        chunk = self._file.read1(_CHUNK_BYTES)
        self.is_at_end = not chunk
        self.buffered_bytes += self._tail.write(chunk)

    def readinto(self, buffer: Buffer) -> int:
        self._group.wait_for_data(self)
        view = memoryview(buffer)
        data = self._head.read(len(view))
        if not data:
            self._head.close()
            self._head = self._tail
            self._tail = _create_spool()
            self._head.seek(0)
            data = self._head.read(len(view))
        view[: len(data)] = data
        self.buffered_bytes -= len(data)
        return len(data)

    def close(self) -> None:
        for file in (self._file, self._head, self._tail):
            file.close()
        super().close()


def _create_spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_MEMORY_BYTES)
