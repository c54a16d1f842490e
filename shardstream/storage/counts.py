"""Stored counts: the results of scanning a large dataset, which later opens read from the disk.

A result is a function of its key, so a missing, corrupt or evicted file costs only another scan.
"""

import io
import os
import pickle
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import msgpack
import xxhash
from filelock import FileLock

from shardstream.format.wire import compress, decompress, pack_array, unpack_array
from shardstream.ragged import Array
from shardstream.version import __version__

type Chunk = Mapping[str, Array]

DIRECTORY_VARIABLE = "SHARDSTREAM_COUNTS_DIR"
# Scanning fewer samples takes about a tenth of a second.
MIN_STORED_SAMPLES = 2**23
_MAX_DIRECTORY_BYTES = 4 * 10**9
_LOCK_TIMEOUT_SECONDS = 120
_FILE_NAME = re.compile(r"([0-9a-f]{32})\.counts(\.\w+)?")
_FRAME_SIZE = struct.Struct("<Q")
_HASH_BYTES = 16
_READ_BYTES = 2**22
_MAX_CHUNK_BYTES = 2**32
# The package's version identifies the code of these, as far as it determines a result.
_KNOWN_PACKAGES = {"shardstream", "builtins", "fractions", "functools", "numpy"}


def is_large(sample_count: int) -> bool:
    """Return whether a scan of `sample_count` samples is worth avoiding."""
    return sample_count >= MIN_STORED_SAMPLES


class _KeyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            raise pickle.PicklingError(f"{value!r} may change without changing its name")
        return NotImplemented


def make_key(*inputs: object) -> str | None:
    """Return a digest of `inputs`, or None if they include user code, such as a custom layout."""
    file = io.BytesIO()
    pickler = _KeyPickler(file, 5)
    # Without the memo, equal values give equal bytes whether or not they are one object.
    pickler.fast = True
    try:
        pickler.dump((__version__, inputs))
    except pickle.PicklingError, TypeError:
        return None
    return xxhash.xxh3_128_hexdigest(file.getvalue())


def iter_stored_chunks(key: str | None, scan: Callable[[], Iterable[Chunk]]) -> Iterator[Chunk]:
    """Yield the chunks of `scan()`, from the file of `key` if there is one, and else store them.

    Of several processes with one key, the first scans and the others wait for its file. With no
    key, or no writable directory, nothing is stored.
    """
    if key is None:
        yield from scan()
        return
    path = _get_directory() / f"{key}.counts"
    with ExitStack() as stack:
        file = _open_verified(path)
        if not file:
            # The lock only avoids duplicate scans. Some mounts have no flock.
            with suppress(OSError, NotImplementedError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{path}.lock", timeout=_LOCK_TIMEOUT_SECONDS))
            file = _open_verified(path)
        if not file:
            yield from _store_chunks(path, scan())
            return
    with file:
        yield from _read_chunks(file)


def _get_directory() -> Path:
    directory = os.environ.get(DIRECTORY_VARIABLE)
    if not directory:
        cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        directory = os.path.join(cache_home, "shardstream", "counts")
    return Path(os.path.expanduser(directory))


# A file has each chunk as a size and a frame, then the size 0, and then the hash of all that.


def _open_verified(path: Path) -> IO[bytes] | None:
    """Return the file at `path`, or None if it is missing or does not match its hash."""
    with suppress(OSError), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        content_bytes = os.fstat(file.fileno()).st_size - _HASH_BYTES
        hasher = xxhash.xxh3_128(path.name.encode())
        for start in range(0, content_bytes, _READ_BYTES):
            hasher.update(file.read(min(_READ_BYTES, content_bytes - start)))
        if file.read() == hasher.digest():
            file.seek(0)
            # Eviction orders files by modification time.
            with suppress(OSError):
                os.utime(path)
            stack.pop_all()
            return file
    return None


def _read_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    while True:
        [frame_bytes] = _FRAME_SIZE.unpack(file.read(_FRAME_SIZE.size))
        if not frame_bytes:
            return
        packed = msgpack.unpackb(decompress(file.read(frame_bytes), _MAX_CHUNK_BYTES))
        yield {name: unpack_array(values) for name, values in packed.items()}


def _store_chunks(path: Path, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks`, and publish them at `path` after the last. Disk errors are ignored."""
    hasher = xxhash.xxh3_128(path.name.encode())
    file = None
    with suppress(OSError):
        file = tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.")  # noqa: SIM115
    if not file:
        yield from chunks
        return

    def write_frame(frame: bytes) -> None:
        data = _FRAME_SIZE.pack(len(frame)) + frame
        hasher.update(data)
        # After a failed write, the file does not match its hash.
        with suppress(OSError):
            file.write(data)

    try:
        for chunk in chunks:
            packed = {name: pack_array(values) for name, values in chunk.items()}
            write_frame(compress(msgpack.packb(packed)))
            yield chunk
        write_frame(b"")
        with suppress(OSError):
            file.write(hasher.digest())
            file.flush()
            os.replace(file.name, path)
            _evict_files(path.parent)
    finally:
        with suppress(OSError):
            file.close()


def _evict_files(directory: Path) -> None:
    """Delete the least recently used files that exceed the capacity, but no foreign ones."""
    files = [(path.stat(), path) for path in directory.iterdir() if _FILE_NAME.fullmatch(path.name)]
    files.sort(key=lambda file: -file[0].st_mtime_ns)
    used_bytes = 0
    for status, path in files:
        if used_bytes > _MAX_DIRECTORY_BYTES:
            path.unlink(missing_ok=True)
        used_bytes += status.st_size
