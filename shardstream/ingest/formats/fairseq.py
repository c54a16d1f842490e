"""The binary format of fairseq and Megatron: ids in `NAME.bin`, and lengths in `NAME.idx`."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from shardstream.errors import InputError
from shardstream.ingest.files import InputFile
from shardstream.ragged import Array, compute_offsets, split_by_total

SUFFIXES = (".bin", ".idx")
# Only Megatron writes the last field of each header, the document count.
# Magic, version, dtype code, sample count, document count.
_MMAP_HEADER = struct.Struct("<9sQBQQ")
# Magic, version, dtype code, item size, sample count, dimension count, document count.
_LEGACY_HEADER = struct.Struct("<8s6Q")
_DOCUMENT_COUNT_BYTES = 8
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_RUN_SAMPLES = 2**16
_RUN_IDS = 2**20


class _IndexHeader(NamedTuple):
    id_dtype: np.dtype
    sample_count: int
    lengths_offset: int
    length_dtype: np.dtype
    is_fairseq: bool
    is_one_based: bool = False


def _read_header(stream: BinaryIO, name: str) -> _IndexHeader:
    # Both toolkits write the same magic, so only the size of an index distinguishes them.
    prefix = stream.read(_LEGACY_HEADER.size).ljust(_LEGACY_HEADER.size, b"\0")
    file_bytes = stream.seek(0, os.SEEK_END)
    header = _parse_mmap_header(prefix, file_bytes) or _parse_legacy_header(prefix, file_bytes)
    if header is None:
        raise InputError(
            f"{name} is not an index of fairseq or Megatron, or is truncated. Check it."
        )
    return header


def _parse_mmap_header(prefix: bytes, file_bytes: int) -> _IndexHeader | None:
    magic, version, dtype_code, sample_count, document_count = _MMAP_HEADER.unpack_from(prefix)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or dtype_code not in _DTYPES:
        return None
    # Each sample has a 4-byte length and an 8-byte pointer.
    extra_bytes = file_bytes - _MMAP_HEADER.size - 12 * sample_count
    is_fairseq = extra_bytes == -_DOCUMENT_COUNT_BYTES
    lengths_offset = _MMAP_HEADER.size
    if is_fairseq:
        lengths_offset -= _DOCUMENT_COUNT_BYTES
    # Megatron appends 8 bytes for each document, and optionally a mode byte for each sample.
    elif extra_bytes - 8 * document_count not in (0, sample_count):
        return None
    id_dtype = np.dtype(_DTYPES[dtype_code])
    return _IndexHeader(id_dtype, sample_count, lengths_offset, np.dtype("<u4"), is_fairseq)


def _parse_legacy_header(prefix: bytes, file_bytes: int) -> _IndexHeader | None:
    fields = _LEGACY_HEADER.unpack(prefix)
    magic, version, dtype_code, _, sample_count, dimension_count, document_count = fields
    if (magic, version) != (b"TNTIDX\0\0", 1) or dtype_code not in _DTYPES:
        return None
    if dimension_count != sample_count:
        return None
    # Two arrays of `sample_count + 1` offsets precede the lengths. All items have 8 bytes.
    lengths_offset = _LEGACY_HEADER.size + 16 * (sample_count + 1)
    extra_bytes = file_bytes - lengths_offset - 8 * sample_count
    is_fairseq = extra_bytes == -_DOCUMENT_COUNT_BYTES
    if is_fairseq:
        lengths_offset -= _DOCUMENT_COUNT_BYTES
    elif extra_bytes != 8 * document_count:
        return None
    id_dtype = np.dtype(_DTYPES[dtype_code])
    # In this layout fairseq adds 1 to each id, for compatibility with Lua.
    return _IndexHeader(
        id_dtype, sample_count, lengths_offset, np.dtype("<i8"), is_fairseq, is_one_based=is_fairseq
    )


def read_special_ids(file: InputFile) -> dict[str, int]:
    """Return the pad and EOS ids of `file` if fairseq wrote it. Megatron has no fixed ids."""
    index_file = file.with_suffix(".idx")
    with index_file.open(seekable=True) as stream:
        if _read_header(stream, index_file.name).is_fairseq:
            return {"pad_id": 1, "eos_id": 2}
    return {}


def read_ids(file: InputFile) -> Iterator[pa.Array]:
    """Yield runs of samples as lists of ids. `file` is either the `.bin` or the `.idx` file."""
    index_file = file.with_suffix(".idx")
    data_file = file if file.suffix == ".bin" else file.with_suffix(".bin")
    mismatch_error = InputError(
        f"{data_file.name} does not match {index_file.name}. Check that both are complete."
    )
    with data_file.open() as stream:
        for header, lengths in _read_lengths(index_file):
            for run_lengths in np.split(lengths, split_by_total(lengths, _RUN_IDS)[1:-1]):
                bounds = compute_offsets(run_lengths)
                expected_bytes = int(bounds[-1]) * header.id_dtype.itemsize
                data = stream.read(expected_bytes)
                if len(data) < expected_bytes:
                    raise mismatch_error
                ids = np.frombuffer(data, header.id_dtype)
                if header.is_one_based:
                    ids = ids - 1
                yield pa.LargeListArray.from_arrays(bounds, ids)
        if stream.read(1):
            raise mismatch_error


def _read_lengths(index_file: InputFile) -> Iterator[tuple[_IndexHeader, Array]]:
    with index_file.open(seekable=True) as stream:
        header = _read_header(stream, index_file.name)
        stream.seek(header.lengths_offset)
        for start in range(0, header.sample_count, _RUN_SAMPLES):
            count = min(header.sample_count - start, _RUN_SAMPLES)
            data = stream.read(count * header.length_dtype.itemsize)
            yield header, np.frombuffer(data, header.length_dtype, count)
