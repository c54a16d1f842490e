"""The errors for columns whose profiles show that they are misread or must not be dropped."""

from collections.abc import Mapping

from shardstream.ingest.inference.column_names import is_symmetric_pair
from shardstream.ingest.inference.mapping import format_type_option
from shardstream.ingest.profiles import KeyProfile
from shardstream.ingest.stats import ColumnError, ReadStats
from shardstream.ingest.unused_keys import suggest_ignoring, suggest_using_label

# A key is judged after this many values, so that a long write does not fail only at its end.
_DECISIVE_VALUE_COUNT = 10_000


def check_profiles(stats: ReadStats, is_complete: bool) -> None:
    """Raise `ColumnError` for an unused flag, unused choices, or ids that are read as floats.

    Args:
        stats: The statistics of all records so far.
        is_complete: Whether no further records follow.
    """
    for field, decimals in stats.decimal_profiles.items():
        if decimals.has_significant_zero:
            raise ColumnError(
                f"{field} holds {decimals.padded_text!r:.60}, whose last 0 a float would lose.",
                location=decimals.location,
                remedy=f"If it holds ids, pass {format_type_option(field, 'string')}. If it holds "
                f"numbers, pass {format_type_option(field, 'float')}.",
            )
    profiles = {
        name: profile
        for name, profile in stats.key_profiles.items()
        if is_complete or profile.count >= _DECISIVE_VALUE_COUNT
    }
    for name, profile in profiles.items():
        choices = _find_choices(name, profiles)
        if choices:
            raise ColumnError(
                f"the keys {', '.join(map(repr, choices))} are not used, and may be the choices of "
                "a question.",
                location=profile.location,
                remedy=suggest_ignoring(choices, stats),
            )
        # A column with no name of its own is known by its number. pandas saves its index so.
        is_row_index = name.isdecimal() and profile.count == len(profile.values)
        if profile.is_flag and not is_row_index:
            remedy = suggest_ignoring([name], stats)
            if stats.has_ignore_option and "." not in name:
                remedy = f"{suggest_using_label(name)} {remedy}"
            raise ColumnError(
                f"the key {name!r} is not used, and may be a flag or a label. Its values are "
                f"{', '.join(sorted(profile.values)):.100}.",
                location=profile.location,
                remedy=remedy,
            )


def _find_choices(name: str, profiles: Mapping[str, KeyProfile]) -> list[str]:
    """Return the keys of the enumeration that `name` starts, as `A` does `A`, `B` and `C`."""
    if name.isdecimal() or not name.endswith(("a", "A", "0", "1")):
        return []
    # Numbers under names such as `x1` and `x2` are coordinates.
    is_letter = len(name.rpartition(".")[2]) == 1
    if not (is_letter or profiles[name].has_text):
        return []
    if not any(is_symmetric_pair(name, other_name) for other_name in profiles):
        return []
    return sorted(other_name for other_name in profiles if other_name[:-1] == name[:-1])
