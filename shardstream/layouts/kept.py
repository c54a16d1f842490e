"""A layout's `keep`: stored numbers and strings that are added to a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardstream.batch.gather import Rows
from shardstream.errors import OptionError
from shardstream.format.schema import Schema


def validate_kept_names(keep: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Return `keep` as a tuple, or raise unless it names number or string fields of `schema`."""
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    scalar_names = {field.name for field in schema.fields if field not in schema.sequence_fields}
    if not set(names) <= scalar_names:
        raise OptionError(f"keep={names} must name numbers or strings, of {schema.describe()}.")
    return names


def add_kept_values(batch: dict[str, Any], names: Sequence[str], rows: Rows) -> dict[str, Any]:
    """Add the fields `names` to `batch`, and return it. Floats become float32, blank rows 0."""
    if not names:
        return batch
    for name in dict.fromkeys(names):
        if name in batch:
            raise OptionError(
                f"keep names {name!r}, which is also a key that the layout produces. Rename the "
                f'field, as in Source(url, fields={{"stored_{name}": "{name}"}}).'
            )
        values = rows.values(name, 0)
        # Strings are a list, which has no dtype.
        if getattr(values, "dtype", None) == np.float64:
            values = values.astype(np.float32)
        batch[name] = values
    return batch
