"""WebDataset shards: tars with a few files for each sample, grouped and decoded by their names."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import msgpack
import numpy as np
lazy from webdataset.autodecode import Decoder, ImageHandler

from shardstream.errors import InputError, OptionError
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.formats.records import RecordConverter
from shardstream.ingest.formats.tar import read_tar
from shardstream.ingest.lines import MAX_RECORD_BYTES
from shardstream.ingest.rows import RUN_ROWS, Records, RowLocations

# Decodes a member by its extension. It returns the same bytes object if it does not apply.
Handler = Callable[[str, bytes], Any]
KEY = "__key__"
URL = "__url__"
MAX_MEMBER_BYTES = 2**30
_MAX_DECOMPRESSED_BYTES = 2**27
_METADATA_NAME = re.compile(r"__[^/]*__($|/)")
# The start of a block in shardstream's own shards, which are also valid WebDataset shards.
_SHARDSTREAM_BLOCK = re.compile(
    rb".{2,99}[\x81\x82]\xa6values\x92\xa2[uif][1248][\xc4-\xc6]", re.DOTALL
)
_RUN_BYTES = 2**23


def _decode_npy(data: bytes) -> Any:
    # An object array is pickled, and unpickling could execute code, so it remains bytes.
    if b"'|O'" in data[: data.find(b"\n")]:
        return data
    return np.load(io.BytesIO(data), allow_pickle=False)


def _decompress_gzip(data: bytes, max_bytes: int) -> bytes:
    content = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it unpacks to more than the limit of {max_bytes:,} bytes")
    return content


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("mp", "msg", "msgpack"), partial(msgpack.unpackb, strict_map_key=False)),
    "npy": _decode_npy,
}


@lru_cache(1024)
def _get_decoder(extension: str) -> Callable[[bytes], Any]:
    return _DECODERS.get(extension.rpartition(".")[2], bytes)


def _get_max_member_bytes(name: str, max_binary_bytes: int = MAX_MEMBER_BYTES) -> int:
    # Parsing needs many times the size of its input, so parsed members have a lower limit.
    if _get_decoder(name.lower().rpartition(".")[2]) in (bytes, _decode_npy):
        return max_binary_bytes
    return MAX_RECORD_BYTES


def read_grouped_samples(
    file: InputFile, get_max_bytes: Callable[[str], int] = _get_max_member_bytes
) -> Iterator[dict[str, Any]]:
    """Yield each sample as the bytes of its members, by extension.

    A sample is a run of members with one key: their path up to the first dot of the base name.

    Args:
        file: The shard.
        get_max_bytes: Returns the size limit for a member's name.
    """
    sample: dict[str, Any] = {}
    seen_keys: set[str] = set()
    for name, data in read_tar(file, get_max_bytes):
        base_index = name.rfind("/") + 1
        dot_index = name.find(".", base_index)
        # Skip members with no extension, hidden files, and the shard's metadata.
        if dot_index <= base_index or (name.startswith("__") and _METADATA_NAME.match(name)):
            continue
        key = name[:dot_index]
        extension = name[dot_index + 1 :].lower()
        if key != sample.get(KEY):
            # Members that are not adjacent would otherwise become several incomplete samples.
            if key in seen_keys:
                raise InputError(
                    f"{file.name} holds {name} apart from the other files of {key}, or twice. "
                    "Sort the files by name when you make it, as tar --sort=name does."
                )
            seen_keys.add(key)
            if sample:
                yield sample
            elif _SHARDSTREAM_BLOCK.match(data):
                raise InputError(f"{file.name} is a shardstream shard. Give it to ShardDataset.")
            sample = {KEY: key, URL: file.name}
        if extension in sample:
            raise InputError(f"{file.name} holds {name} twice. Give each sample a unique key.")
        sample[extension] = data
    if sample:
        yield sample


def create_handler(handlers: Any) -> Handler:
    """Combine `handlers`: one or several of webdataset's handlers or image formats."""
    specs = handlers if isinstance(handlers, list | tuple) else [handlers]
    try:
        functions = [ImageHandler(spec) if isinstance(spec, str) else spec for spec in specs]
        # The empty lists disable webdataset's default handlers, which unpickle.
        return Decoder(functions, pre=[], post=[]).decode1  # type: ignore[no-any-return]
    except AssertionError, ValueError:
        raise OptionError(
            "decode must be webdataset's handlers, or its names for images such as 'rgb', got "
            f"{handlers!r}."
        ) from None


def decode_sample(sample: dict[str, Any], handle: Handler | None = None) -> dict[str, Any]:
    """Decode `sample` in place, with `handle` before the built-in decoders, and return it.

    Members with an unknown extension remain bytes, and nothing is unpickled.
    """
    _decode_members(sample, handle)
    return sample


def _decode_members(sample: dict[str, Any], handle: Handler | None = None) -> int:
    """Decode `sample` in place, and return the decompressed bytes of its members."""
    total_bytes = 0
    for extension, data in sample.items():
        if type(data) is not bytes:
            continue
        try:
            inner_extension = extension
            while inner_extension.endswith(".gz"):
                inner_extension = inner_extension.removesuffix(".gz")
                max_bytes = _get_max_member_bytes(inner_extension, _MAX_DECOMPRESSED_BYTES)
                data = _decompress_gzip(data, max_bytes)
            value = handle(inner_extension, data) if handle else data
            if value is data:
                value = _get_decoder(inner_extension)(data)
            sample[extension] = value
            total_bytes += len(data)
        except (EOFError, OSError, RecursionError, TypeError, ValueError, zlib.error) as error:
            raise InputError(
                f"{sample[KEY]}.{extension} is not what its name says "
                f"({error or type(error).__name__}). Correct it, or restore the shard.",
                location=f"{sample[URL]}, sample {sample[KEY]}",
            ) from None
    return total_bytes


def is_webdataset(file: InputFile) -> bool:
    """Return whether the tar `file` starts with numbered samples, and not with corpus files."""
    try:
        samples = list(islice(read_grouped_samples(file, lambda _: MAX_RECORD_BYTES), 2))
    except InputError:
        return False
    if len(samples) < 2 or not all(re.search(r"\d[^/]*$", sample[KEY]) for sample in samples):
        return False
    return any(_get_decoder(extension.removesuffix(".gz")) is not bytes for extension in samples[0])


def read_webdataset(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield one record for each sample of the shard `file`. The columns are the extensions."""
    converter = RecordConverter(context)
    samples = enumerate(read_grouped_samples(file), 1)
    while True:
        keys = []
        sample_numbers = []
        records = []
        run_bytes = 0
        # This stays 0 if no sample remains.
        sample_number = 0
        for sample_number, sample in islice(samples, RUN_ROWS):
            try:
                run_bytes += _decode_members(sample)
            except InputError as error:
                context.stats.skip(error)
                continue
            keys.append(sample.pop(KEY))
            del sample[URL]
            sample_numbers.append(sample_number)
            records.append({name: _normalize_value(name, value) for name, value in sample.items()})
            if run_bytes > _RUN_BYTES:
                break
        if not sample_number:
            return
        if records:
            locations = RowLocations(file.name, "sample", np.array(sample_numbers), keys)
            yield from converter.convert_run(records, locations)


def _normalize_value(extension: str, value: Any) -> Any:
    # An editor may add a byte order mark and a final newline to a text file.
    if type(value) is str and "js" not in extension:
        return value.removeprefix("\ufeff").rstrip("\r\n")
    if type(value) is np.ndarray:
        if value.ndim == 0:
            return value.item()
        # Arrow only converts one-dimensional arrays.
        if value.ndim > 1:
            return list(value)
    # The items of a list such as [src, tgt] become numbered columns.
    elif type(value) is list and value and isinstance(value[0], str | list):
        return {str(number): item for number, item in enumerate(value, 1)}
    return value
