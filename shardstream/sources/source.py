"""`Source`: which samples and fields to take from a dataset, and how to tag them."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from shardstream.condition import Condition
from shardstream.errors import OptionError, validate_int
from shardstream.format.schema import LABEL
from shardstream.ragged import Array
from shardstream.sources.context import Context

Tag = str | int | Sequence[str | int]
_MAX_DENOMINATOR = 10**7
_EXAMPLES = {
    "fields": '{"src": "de"}',
    "prefixes": '{"src": "summarize: "}',
    "tags": '{"src": "<2de>"}',
}


class Split(NamedTuple):
    """One part of `Source.split`: the held-out samples if `is_held_out`, or else the rest."""

    size: int | Fraction  # the count or the fraction that is held out
    seed: int
    is_held_out: bool
    by: str | None = None  # the field whose values define groups

    def describe(self) -> str:
        if self.by:
            return f"split({float(self.size):.10g}, by={self.by!r}, seed={self.seed})"
        return f"split({float(self.size):.10g}, seed={self.seed})"


@dataclass(frozen=True, eq=False)
class Source:
    """A read-only view of a dataset. It is accepted wherever a URL is.

    Args:
        location: A directory, URL or pattern, another `Source`, or a list of those.
        fields: Maps a new field name to the field to read, or to None to drop the field of that
            name. Other fields are kept.
        prefixes: Maps a token field, by its new name, to text that replaces its stored prefix.
        tags: Maps a token field, by its new name, to text, an id or a list of those, which is
            inserted after its prefix.
        where: Select the samples that meet this condition, such as `score > 0.7`. `length(src)`
            counts the tokens of `src` without special tokens, or the characters of a string.
        indices: Select the samples at these indices in write order, or those that a mask marks.
        labels: Renumber the classes of the field `label` in this order, such as the training
            set's `labels`. For other fields, a dict of such lists by new name.
        context: Put the previous sentences of each sample's document before it. See `Context`.
    """

    location: Any
    _: KW_ONLY
    fields: Mapping[str, str | None] | None = None
    prefixes: Mapping[str, str] | None = None
    tags: Mapping[str, Tag] | None = None
    where: str | None = None
    indices: Any = None
    labels: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    context: Context | None = None
    _split: Split | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, example in _EXAMPLES.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, Mapping):
                raise OptionError(
                    f"Give {name} by token field, as in {example}, got {value!r:.60}."
                )
            object.__setattr__(self, name, dict(value))
        if self.where is not None:
            if not isinstance(self.where, str):
                raise OptionError(
                    f'where must be a string, such as "score > 0.7", got {self.where!r:.60}.'
                )
            # Parse it now, so that a syntax error is raised where the Source is created.
            Condition(self.where)
        if not isinstance(self.context, Context | None):
            raise OptionError(
                'context must be a Context, such as Context(by="document", previous=3, '
                f'separator="<sep>"), got {self.context!r:.60}.'
            )
        if self.indices is not None:
            object.__setattr__(self, "indices", _parse_indices(self.indices))
        if self.labels is not None:
            object.__setattr__(self, "labels", _parse_labels(self.labels))

    @property
    def classes_by_field(self) -> Mapping[str, Sequence[str]]:
        return self.labels if isinstance(self.labels, Mapping) else {}

    def split(self, size: float, *, by: str | None = None, seed: int = 0) -> tuple[Source, Source]:
        """Split the source at random, and return the remaining part and the held-out part.

        No sample changes parts with `fields`, `tags`, the order of a list, the data's location,
        or an append. With a fraction, none does with `where` or `indices` either. A count is drawn
        from each dataset's first write, so appended samples are held out only if their group is.

        Args:
            size: The number of samples to hold out, or a fraction between 0 and 1.
            by: A number, string or token field. Samples with the same value form a group, which
                stays in one part. A count then holds out whole groups until it is reached, and a
                fraction is each group's probability of being held out.
            seed: Determines which samples are held out.
        """
        held_out_size: int | Fraction
        if isinstance(size, numbers.Integral) or not isinstance(size, numbers.Real):
            held_out_size = validate_int("The size of a split", size, 1)
        elif 0 < float(size) < 1:
            # This recovers the decimal that the user wrote: 0.1 becomes exactly 1/10.
            held_out_size = Fraction(float(size)).limit_denominator(_MAX_DENOMINATOR)
            if held_out_size.denominator == 1:
                raise OptionError(
                    f"A fraction must be at least {1 / _MAX_DENOMINATOR:g} away from 0 and 1, got "
                    f"split({size!r}). Give a count."
                )
        else:
            raise OptionError(f"size must be a count, or a fraction between 0 and 1, got {size!r}.")
        seed = validate_int("seed", seed, 0)
        if by is not None and not (isinstance(by, str) and by):
            raise OptionError(f'by must be the name of one field, such as "src", got {by!r:.60}.')
        remaining = Source(self, _split=Split(held_out_size, seed, is_held_out=False, by=by))
        held_out = Source(self, _split=Split(held_out_size, seed, is_held_out=True, by=by))
        return remaining, held_out


def _parse_indices(value: Any) -> Array:
    """Return a copy of `value` as a flat array of integers or booleans."""
    indices = np.array(list(value) if isinstance(value, set | frozenset) else value)
    if indices.ndim != 1 or not len(indices) or indices.dtype.kind not in "biu":
        raise OptionError(
            f"indices must be a mask, or list one or more integers, got {value!r:.60}."
        )
    return indices


def _parse_labels(labels: Any) -> dict[str, tuple[str, ...]]:
    """Return the class names in `labels`, by field."""
    by_field = labels if isinstance(labels, Mapping) else {LABEL: labels}
    parsed = {}
    for name, classes in by_field.items():
        # A set has another order in each process.
        is_set_or_string = isinstance(classes, str | set | frozenset)
        is_ordered = isinstance(classes, Iterable) and not is_set_or_string
        if is_ordered:
            parsed[name] = tuple(map(str, classes))
        if not is_ordered or len(set(parsed[name])) < len(parsed[name]):
            raise OptionError(
                "labels must list distinct classes in the order of their ids, as the training "
                f"dataset's `labels` does, or map fields to such lists, got {labels!r:.200}."
            )
    return parsed
