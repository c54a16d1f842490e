"""Summaries of a column's values, for the properties that no single value shows.

A 0 may be a count or a flag, and 1.10 may be a number or an id. The rest of the column decides, so
a profile accumulates over all records, and the profiles of input splits can be merged.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

# With more distinct values, a column is an attribute such as a count or a topic.
_MAX_FLAG_VALUES = 5
_BOOLEAN_TEXTS = frozenset(["0", "1", "-1", "yes", "no", "y", "n", "t", "f", "on", "off"])
_JUDGMENT_TEXT = """
    good bad best worst better worse right wrong correct incorrect valid invalid ok pass passed
    fail failed accept accepted reject rejected positive negative desirable undesirable
"""
JUDGMENT_WORDS = frozenset(_JUDGMENT_TEXT.split())
_NEGATION_PREFIX = re.compile(r"^(not|non|un|in|im|ir|dis)[ _-]?")


@dataclass
class KeyProfile:
    """The values of an unused key whose name is unknown.

    Attributes:
        values: The distinct values in lower case, up to one more than a flag can have.
        count: The number of values that were added.
        location: The first record that has the key.
    """

    values: set[str] = field(default_factory=set)
    count: int = 0
    location: str = ""

    @property
    def is_varied(self) -> bool:
        """Whether no further value can make the key a flag."""
        return len(self.values) > _MAX_FLAG_VALUES

    @property
    def is_flag(self) -> bool:
        """Whether the values are booleans in any spelling, or a few classes that judge a sample."""
        if self.is_varied or not self.values:
            return False
        if self.values <= _BOOLEAN_TEXTS or self.values & JUDGMENT_WORDS:
            return True
        # One class negates another, as in "safe" and "unsafe".
        negated_values = filter(_NEGATION_PREFIX.match, self.values)
        return any(_NEGATION_PREFIX.sub("", value) in self.values for value in negated_values)

    @property
    def has_text(self) -> bool:
        return not all(value.removeprefix("-").isdecimal() for value in self.values)

    def add_values(self, values: Iterable[object], count: int) -> None:
        """Add `count` values, of which `values` are the distinct ones."""
        self.count += count
        for value in values:
            if self.is_varied:
                break
            text = str(value).strip().casefold()
            if text:
                self.values.add(text)

    def merge(self, other: KeyProfile) -> None:
        self.add_values(sorted(other.values), other.count)
        self.location = self.location or other.location


@dataclass
class DecimalProfile:
    """The decimals, such as 1.10, in a column of text that is read as floats.

    Attributes:
        min_digits: The smallest number of digits after the point.
        padded_text: The value with the most such digits among those that end in 0, or "".
        location: The record that has `padded_text`.
    """

    min_digits: int
    padded_text: str = ""
    location: str = ""

    @property
    def padded_digits(self) -> int:
        return len(self.padded_text.partition(".")[2])

    @property
    def has_significant_zero(self) -> bool:
        # Programs print either the shortest form of a number, or a fixed number of digits.
        return self.padded_digits > self.min_digits

    def merge(self, other: DecimalProfile) -> None:
        self.min_digits = min(self.min_digits, other.min_digits)
        if other.padded_digits > self.padded_digits:
            self.padded_text = other.padded_text
            self.location = other.location
