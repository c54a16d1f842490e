"""The three primitives of the format: typed arrays, zstd frames and hashes."""

import threading
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from typing import Any

import msgpack
import msgspec
import numpy as np
import xxhash
import zstandard

from shardstream.errors import DamagedDataError, ShardstreamError
from shardstream.ragged import Array

MAX_MEMBER_BYTES = 2**30
# Short matches among ids are mostly chance. Skipping them compresses about twice as fast as
# level 3, to a size at most 5% larger on real text.
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=16, min_match=6, window_log=19, write_checksum=1
)
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("u1", "u2", "u4", "u8", "i8", "f2", "f4", "f8")
}


class _Contexts(threading.local):
    """The zstd context of each thread. One is slow to create, and is not thread-safe."""

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def pack_array(array: Array) -> list[Any]:
    """Return `array`, flattened, as the msgpack list `[dtype, little-endian bytes]`."""
    # The first character is the byte order.
    dtype_name = array.dtype.str[1:]
    values = np.ascontiguousarray(array, _DTYPES[dtype_name]).reshape(-1)
    return [dtype_name, values.view(np.uint8).data]


def unpack_array(packed: list[Any]) -> Array:
    """Return a flat view of the bytes in `packed`, the result of `pack_array`."""
    dtype_name, data = packed
    return np.frombuffer(data, _DTYPES[dtype_name])


def compress(data: bytes) -> bytes:
    """Return `data` as one zstd frame, which declares its size and carries a checksum."""
    return zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS).compress(data)


def decompress(frame: Buffer, max_bytes: int) -> bytes:
    """Return the content of `frame`, which must be exactly one frame of at most `max_bytes`."""
    data = memoryview(frame)
    # zstandard ignores max_output_size when the frame declares a size.
    size = zstandard.frame_content_size(data)
    if not 0 <= size <= max_bytes:
        raise ValueError(f"a frame declares {size:,} bytes, expected at most {max_bytes:,}")
    return _contexts.decompressor.decompress(data, allow_extra_data=False)


def compute_hash(data: bytes | memoryview) -> int:
    """Return the XXH3-64 hash of `data`."""
    return xxhash.xxh3_64_intdigest(data)


def compute_hex_hash(data: bytes | memoryview) -> str:
    """Return the XXH3-64 hash of `data`, as 16 hexadecimal digits."""
    return xxhash.xxh3_64_hexdigest(data)


def make_corruption_error(location: str, problem: str) -> DamagedDataError:
    """Return the error for the corrupt file at `location`. `problem` is a clause about the file."""
    return DamagedDataError(
        f"{location} is damaged: {problem}. Restore it from a copy, or write the dataset again."
    )


@contextmanager
def wrap_parse_errors(location: str) -> Iterator[None]:
    """Report any failure to parse stored bytes as `DamagedDataError` for the file at `location`."""
    try:
        yield
    except ShardstreamError:
        raise
    except KeyError as error:
        raise make_corruption_error(location, f"it lacks {error}") from error
    except (
        ArithmeticError,
        AttributeError,
        IndexError,
        MemoryError,
        RecursionError,
        TypeError,
        ValueError,
        msgpack.UnpackException,
        msgspec.DecodeError,
        zstandard.ZstdError,
    ) as error:
        raise make_corruption_error(location, str(error) or type(error).__name__) from error
