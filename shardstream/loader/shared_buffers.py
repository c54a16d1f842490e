"""Passing large arrays to workers in one temporary file, which they all map."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from itertools import accumulate
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from pickle import PickleBuffer
from typing import IO, Any, ClassVar

import xxhash

# A smaller buffer stays in the pickle.
_MIN_BUFFER_BYTES = 2**14
# Smaller totals are copied to each worker.
MIN_SHARED_BYTES = 2**23
_ALIGNMENT_BYTES = 64


class SharedBuffers:
    """Collects the out-of-band buffers of a pickle. In the worker, it unpickles to a list of them.

    A worker's mapping is copy-on-write, so a buffer behaves as if it had been copied.
    """

    # The digest and the file of the latest buffers, which the next worker is likely to need too.
    _latest: ClassVar[tuple[str, IO[bytes]] | None] = None

    def __init__(self) -> None:
        self._buffers: list[memoryview] = []

    def add(self, buffer: PickleBuffer) -> bool:
        """The pickler's `buffer_callback`: return whether `buffer` must stay in the pickle."""
        data = buffer.raw()
        if data.nbytes < _MIN_BUFFER_BYTES:
            return True
        self._buffers.append(data)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        sizes = [data.nbytes for data in self._buffers]
        # Only POSIX can pass a descriptor.
        if sum(sizes) >= MIN_SHARED_BYTES and os.name == "posix":
            padded_sizes = (size + -size % _ALIGNMENT_BYTES for size in sizes[:-1])
            starts = list(accumulate(padded_sizes, initial=0))
            try:
                descriptor = _pass_descriptor(self._write_file(starts))
                return _map_buffers, (descriptor, starts, sizes)
            except OSError:  # the temporary directory is full or read-only
                pass
        return list, (list(map(bytearray, self._buffers)),)

    def _write_file(self, starts: Sequence[int]) -> IO[bytes]:
        hasher = xxhash.xxh3_128(repr(starts).encode())
        for data in self._buffers:
            hasher.update(data)
        digest = hasher.hexdigest()
        latest = SharedBuffers._latest
        if latest and latest[0] == digest:
            return latest[1]
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for start, data in zip(starts, self._buffers, strict=True):
                file.seek(start)
                file.write(data)
            file.flush()
        except OSError:
            file.close()
            raise
        SharedBuffers._latest = (digest, file)
        if latest:
            latest[1].close()
        return file


def _pass_descriptor(file: IO[bytes]) -> Any:
    """Return a picklable descriptor of `file`, which stays valid if `file` is closed."""
    descriptor = file.fileno()
    popen = get_spawning_popen()
    if popen is not None:
        # A new process gets its descriptors only after all its arguments are pickled. By then
        # another argument may have closed `file`, and reused its descriptor.
        descriptor = os.dup(descriptor)
        weakref.finalize(popen, os.close, descriptor)
    return reduction.DupFd(descriptor)


def _map_buffers(descriptor: Any, starts: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
    with open(descriptor.detach(), "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
