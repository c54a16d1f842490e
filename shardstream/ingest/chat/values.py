"""Conversion of a column's values to JSON's types: from strings, from NumPy and from Arrow."""

import ast
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

type _Decoder = Callable[[Any], Any]

_SERIALIZED_START = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError


encode_json = json.JSONEncoder(ensure_ascii=False, default=_convert_for_json).encode


def format_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    # A float from a JSON file has its source text.
    return getattr(value, "text", None) or encode_json(value)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a list, in any of the types that Python and pandas use."""
    return isinstance(value, list | tuple | np.ndarray)


def starts_with_object(text: str) -> bool:
    """Return whether `text` starts like a serialized object, or like a list of objects."""
    return _SERIALIZED_START.match(text) is not None


def parse_serialized(value: Any) -> Any:
    """Parse a string of JSON or a Python literal, or raise `ValueError`. Other values pass."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    with suppress(ValueError):
        return json.loads(value)
    # pandas and the csv module store a list as its `repr`.
    try:
        return ast.literal_eval(value.strip())
    except (SyntaxError, MemoryError, TypeError) as error:
        raise ValueError(str(error)) from None


def decode_arrow_values(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return `values` as the objects that were stored.

    Arrow gives every struct the keys of all structs, as nulls, and holds the `Json` feature of
    datasets as text. This reverses both. Nulls inside that text are intentional, and are kept.
    """
    items: list[Any] = values.to_pylist()
    decode = _create_decoder(values.type)
    if decode is None:
        return items
    return list(_decode_list(decode, items))


def _create_decoder(data_type: pa.DataType) -> _Decoder | None:
    """Return the function that restores a non-null value, or None if it needs no change."""
    if isinstance(data_type, pa.JsonType):
        return _decode_json
    if pa.types.is_struct(data_type):
        decoders = {field.name: _create_decoder(field.type) for field in data_type}
        return partial(_decode_struct, {key: decode for key, decode in decoders.items() if decode})
    if pa.types.is_map(data_type):
        return partial(_decode_map, _create_decoder(data_type.item_type))
    if pa.types.is_nested(data_type) and hasattr(data_type, "value_type"):
        decode_item = _create_decoder(data_type.value_type)
        if decode_item:
            return partial(_decode_list, decode_item)
    return None


def _decode_json(text: str) -> Any:
    # Arrow does not validate the text. If an object is required, its consumer reports the error.
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _decode_struct(decoders: Mapping[str, _Decoder], struct: dict[str, Any]) -> dict[str, Any]:
    if None in struct.values():
        struct = {key: value for key, value in struct.items() if value is not None}
    for key, decode in decoders.items():
        if key in struct:
            struct[key] = decode(struct[key])
    return struct


def _decode_map(decode: _Decoder | None, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    entries = dict(pairs)
    if decode is None:
        return entries
    return dict(zip(entries, _decode_list(decode, list(entries.values())), strict=True))


def _decode_list(decode: _Decoder, items: list[Any]) -> list[Any]:
    return [None if item is None else decode(item) for item in items]
