"""Counts of the records that reading drops, and the limit on bad records."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from shardstream.errors import InputError, UnreadableError, format_option
from shardstream.ingest.profiles import DecimalProfile, KeyProfile
from shardstream.ragged import Array

BAD = "bad"
DEFAULT_MAX_BAD_FRACTION = 0.01
SKIP_HINT = f"To skip such records and count them, pass {format_option('skip_bad', True)}."
_TOLERATED_BAD_COUNT = 10
_MAX_BAD_LOCATIONS = 1000
_MAX_IGNORED_KEYS = 1000
_EARLY_CHECK_BAD_COUNT = 2000
# The location of an error in a record: a file, and then a unit with a number or a key.
_LOCATION = re.compile(r"(?P<file>.*), (?:line|row|record|sample) (?:(?P<line>\d[\d,]*)(?:$|, )|)")


def exceeds_bad_limit(bad_count: int, total_count: int, max_bad_fraction: float) -> bool:
    """Return whether `bad_count` is more than `max_bad_fraction` of `total_count`."""
    # Under the default limit, a small file may have a few bad records, up to half of it.
    is_tolerated = (
        max_bad_fraction == DEFAULT_MAX_BAD_FRACTION
        and bad_count <= _TOLERATED_BAD_COUNT
        and 2 * bad_count <= total_count
    )
    return bad_count > max_bad_fraction * total_count and not is_tolerated


class ColumnError(InputError):
    """An entire column is misread, so `skip_bad` must not hide the error."""


class DroppedRecord(msgspec.Struct, omit_defaults=True):
    """A record that reading dropped. The attribute names are the keys of its JSON."""

    file: str
    line: int | None
    reason: str
    error: str = ""

    @classmethod
    def from_error(cls, error: InputError) -> DroppedRecord:
        match = _LOCATION.match(error.location)
        if not match:
            return cls(error.location, None, BAD, str(error))
        line = int(match["line"].replace(",", "")) if match["line"] else None
        return cls(match["file"], line, BAD, str(error))


@dataclass
class ReadStats:
    """The statistics of one pass over a corpus or a split.

    Attributes:
        max_bad_fraction: The fraction of records that may be skipped. With None, the first bad
            record raises.
        counts: The number of dropped records, by reason.
        bad_locations: The locations of the first bad records.
        dropped_records: Each dropped record, or None if they are only counted.
        first_error: The error message of the first bad record.
        good_count: The number of records that were read.
        ignore: The keys that the user's `ignore` option names.
        ignores_all_keys: Whether every unused key is listed, and none raises.
        ignored_keys: The dotted names of the keys that no field uses.
        matched_ignore: The items of `ignore` that have matched such a key.
        other_columns: The column of each field, for files in which those differ from the first's.
        has_ignore_option: False for the samples of a `Writer`, whose errors cannot suggest it.
        key_profiles: The values of each ignored key whose name is unknown.
        unlocated_profiles: The profiles that wait for `locate_profiles`.
        decimal_profiles: The values of each field that was inferred to hold floats.
        reasoning_keys: The dotted names of the keys from which reasoning was read.
    """

    max_bad_fraction: float | None = None
    counts: Counter[str] = field(default_factory=Counter)
    bad_locations: list[str] = field(default_factory=list)
    dropped_records: list[DroppedRecord] | None = None
    first_error: str = ""
    good_count: int = 0
    ignore: tuple[str, ...] = ()
    ignores_all_keys: bool = False
    ignored_keys: set[str] = field(default_factory=set)
    matched_ignore: set[str] = field(default_factory=set)
    other_columns: list[dict[str, str]] = field(default_factory=list)
    has_ignore_option: bool = True
    key_profiles: dict[str, KeyProfile] = field(default_factory=dict)
    unlocated_profiles: list[KeyProfile] = field(default_factory=list)
    decimal_profiles: dict[str, DecimalProfile] = field(default_factory=dict)
    reasoning_keys: set[str] = field(default_factory=set)

    def get_key_profile(self, name: str) -> KeyProfile:
        """Return the profile of the key `name`. Past the limit on keys, it is a temporary one."""
        profile = self.key_profiles.get(name)
        if profile is None:
            profile = KeyProfile()
            if len(self.key_profiles) < _MAX_IGNORED_KEYS:
                self.key_profiles[name] = profile
        return profile

    def locate_profiles(self, locate: Callable[[int], str], row: int) -> None:
        """Give the location of `row` to the profiles of the keys that first occurred in it."""
        while self.unlocated_profiles:
            self.unlocated_profiles.pop().location = locate(row)

    def add_decimal_profile(self, name: str, profile: DecimalProfile) -> None:
        """Merge `profile` into that of the field `name`."""
        self.decimal_profiles.setdefault(name, profile).merge(profile)

    def add_other_columns(self, columns: dict[str, str]) -> None:
        """Add `columns` to `other_columns`, unless an earlier file had the same."""
        if columns not in self.other_columns:
            self.other_columns.append(columns)

    def add_ignored_keys(self, names: Iterable[str]) -> None:
        """Add `names` to `ignored_keys`, up to a limit, since a file may use ids as keys."""
        for name in names:
            if len(self.ignored_keys) < _MAX_IGNORED_KEYS:
                self.ignored_keys.add(name)

    def drop_records(self, reason: str, file_name: str, lines: Array) -> None:
        """Count the records at `lines` of a file as dropped for `reason`."""
        self.counts[reason] += len(lines)
        if self.dropped_records is not None:
            for line in lines.tolist():
                self.dropped_records.append(DroppedRecord(file_name, line, reason))

    def skip(self, error: InputError) -> None:
        """Count the record that caused `error`, or raise if skipping is not enabled."""
        if self.max_bad_fraction is None:
            remedy = f"{error.remedy} {SKIP_HINT}".lstrip()
            raise InputError(error.problem, location=error.location, remedy=remedy) from None
        self.counts[BAD] += 1
        if self.dropped_records is not None:
            self.dropped_records.append(DroppedRecord.from_error(error))
        self.first_error = self.first_error or error.message
        if len(self.bad_locations) < _MAX_BAD_LOCATIONS:
            self.bad_locations.append(os.path.basename(error.location))
        # Fail before the end of a large file if almost no record is readable.
        if self.counts[BAD] > _EARLY_CHECK_BAD_COUNT + 100 * self.good_count:
            self.check_bad_fraction()

    def convert_valid_rows[R](
        self, row_count: int, convert: Callable[[Array | None], R]
    ) -> R | None:
        """Convert a run of records, and skip those for which `convert` raises `InputError`.

        Args:
            row_count: The number of records in the run.
            convert: Converts the rows with the specified indices, or all rows for None.

        Returns:
            The result of `convert` for the valid rows, or None if all rows are bad.
        """
        try:
            return convert(None)
        except ColumnError, UnreadableError:
            raise
        except InputError as error:
            if self.max_bad_fraction is None:
                self.skip(error)  # raises
        valid_rows = self._find_valid_rows(np.arange(row_count), convert)
        if not valid_rows:
            return None
        return convert(np.array(valid_rows))

    def _find_valid_rows(self, rows: Array, convert: Callable[[Array], object]) -> list[int]:
        # Conversion is vectorized and stops at its first error, so bisection isolates bad rows.
        try:
            convert(rows)
            return list(rows)
        except ColumnError, UnreadableError:
            raise
        except InputError as error:
            if len(rows) == 1:
                self.skip(error)
                return []
        first_half, second_half = np.array_split(rows, 2)
        valid_rows = self._find_valid_rows(first_half, convert)
        return valid_rows + self._find_valid_rows(second_half, convert)

    def merge(self, other: ReadStats) -> None:
        """Add the statistics of `other`, whose records follow these in the corpus."""
        self.counts.update(other.counts)
        if self.dropped_records is not None:
            self.dropped_records += other.dropped_records or ()
        self.bad_locations = (self.bad_locations + other.bad_locations)[:_MAX_BAD_LOCATIONS]
        self.first_error = self.first_error or other.first_error
        self.good_count += other.good_count
        self.add_ignored_keys(sorted(other.ignored_keys))
        self.matched_ignore |= other.matched_ignore
        for columns in other.other_columns:
            self.add_other_columns(columns)
        for name, key_profile in other.key_profiles.items():
            self.get_key_profile(name).merge(key_profile)
        for name, decimal_profile in other.decimal_profiles.items():
            self.add_decimal_profile(name, decimal_profile)

    def check_bad_fraction(self) -> None:
        """Raise if the bad records exceed the limit, which suggests that the file is misread."""
        if self.max_bad_fraction is None:
            return
        bad_count = self.counts[BAD]
        total_count = bad_count + self.good_count
        if exceeds_bad_limit(bad_count, total_count, self.max_bad_fraction):
            option = format_option("skip_bad", flag="--max-bad")
            raise ColumnError(
                f"{bad_count:,} of {total_count:,} records cannot be read, and the limit is "
                f"{self.max_bad_fraction:.2%}.",
                remedy=f"Check the options, or raise the limit with {option}. "
                f"The first: {self.first_error}",
            )
