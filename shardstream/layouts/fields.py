"""The layout that returns every field unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

from shardstream.batch.gather import Rows
from shardstream.batch.layout import Layout
from shardstream.batch.template import Template
from shardstream.errors import OptionError
from shardstream.format.schema import Schema
from shardstream.plan.options import BatchingConfig


@dataclass(frozen=True)
class Fields(Layout):
    """Every field under its own name. Ids and float arrays are padded, and have `FIELD_lengths`.

    Args:
        by: The field whose length buckets samples. Under `max_tokens` every tensor must fit, so
            samples are then bucketed by their longest field.
        only: The fields to return. By default all.
    """

    by: str | None = None
    _: KW_ONLY
    only: Sequence[str] | None = None
    # Set by `resolve_defaults`: the fields of `only` that are padded, with `by` first.
    _sequence_names: tuple[str, ...] = field(default=(), repr=False)

    def resolve_defaults(self, schema: Schema, options: BatchingConfig) -> Self:
        names = [field.name for field in schema.fields]
        only = (self.only,) if isinstance(self.only, str) else tuple(self.only or names)
        sequence_names = [field.name for field in schema.sequence_fields if field.name in only]
        if not set(only) <= set(names) or self.by not in (None, *sequence_names):
            raise OptionError(
                f"{self} names a field that is missing, or buckets by one that is not a sequence. "
                f"The dataset holds {schema.describe()}."
            )
        conflicts = {f"{name}_lengths" for name in sequence_names} & set(only)
        if conflicts:
            raise OptionError(
                f"The field {conflicts.pop()!r} hides lengths that the layout adds under that key. "
                "Leave it out of `only`."
            )
        # The order of the templates is the order in which bucketing receives their lengths.
        sequence_names.sort(key=lambda name: name != self.by)
        return replace(self, only=only, _sequence_names=tuple(sequence_names))

    def templates(self, schema: Schema) -> Mapping[str, Template]:
        return {name: Template.of(schema, name) for name in self._sequence_names}

    def get_scalar_names(self, schema: Schema) -> Sequence[str]:
        return [name for name in self.only or () if name not in self._sequence_names]

    def get_bucketing_template(self, options: BatchingConfig) -> str | None:
        if options.max_tokens:
            return None
        return self.by

    def collate(self, rows: Rows) -> dict[str, Any]:
        batch = {}
        for name in self.only or ():
            if name in self._sequence_names:
                batch[name] = rows.padded(name)
                batch[f"{name}_lengths"] = rows.lengths(name)
            else:
                batch[name] = rows.values(name)
        return batch
