"""The dotted names of nested keys, and the accounting for those that nothing consumes."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardstream.errors import InputError
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.unused_keys import account_for_key, find_ignore_matches, record_ignored_key


class KeyPath(NamedTuple):
    """The position of an object in a record.

    Attributes:
        name: The dotted name, which starts with the column and has no list indices.
        stats: Has the `ignore` option of a corpus, and lists the ignored keys.
    """

    name: str
    stats: ReadStats

    def join(self, key: str) -> KeyPath:
        return KeyPath(f"{self.name}.{key}", self.stats)

    def report_unused(self, remaining: Mapping[str, Any]) -> None:
        """Account for the keys that are left after the known ones were popped from an object."""
        for key, value in remaining.items():
            account_for_key(f"{self.name}.{key}", value, self.stats)

    def report_ignored(self, key: str) -> None:
        """List `key` as ignored, because its format defines it and no template renders it."""
        record_ignored_key(f"{self.name}.{key}", self.stats)

    def is_ignored(self, key: str) -> bool:
        """Return whether the `ignore` option names `key`."""
        return bool(find_ignore_matches(f"{self.name}.{key}", self.stats.ignore))

    def report_reasoning(self, key: str) -> None:
        """Record that `key` holds reasoning, so that an error can name it."""
        self.stats.reasoning_keys.add(f"{self.name}.{key}")

    def remove_ignored(self, remaining: dict[str, Any], keys: Iterable[str]) -> None:
        """Remove from `remaining` those of `keys` that the `ignore` option names."""
        if not self.stats.ignore:
            return
        for key in keys:
            if key in remaining and self.is_ignored(key):
                del remaining[key]
                self.report_ignored(key)

    def pop_synonyms(self, remaining: dict[str, Any], keys: Iterable[str]) -> Any:
        """Remove `keys` from `remaining`, and return their common value or None.

        Null and empty strings count as absent. Raises `InputError` if two values differ.
        """
        first_key = None
        first_value = None
        for key in keys:
            value = remaining.pop(key, None)
            if value is None or (isinstance(value, str) and not value):
                continue
            if first_key is None:
                first_key = key
                first_value = value
            elif value != first_value:
                raise InputError(
                    f"{self.name}.{first_key} is {first_value!r:.60} and {self.name}.{key} is "
                    f"{value!r:.60}, but both keys have the same meaning.",
                    remedy="Remove one.",
                )
        return first_value


def copy_without_nulls(value: Any) -> dict[str, Any]:
    """Return a copy of the mapping `value`. Nulls are omitted, since templates test for keys."""
    return {key: item for key, item in value.items() if item is not None}
