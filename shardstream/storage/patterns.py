"""Expanding globs and brace patterns into file names."""

import glob
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from braceexpand import braceexpand

from shardstream.errors import InputError, OptionError, UnreadableError
from shardstream.storage.directory import HTTP_SCHEMES
from shardstream.storage.messages import redact_secrets, wrap_storage_errors
from shardstream.storage.opening import Storage

MAX_NAMES = 10**6
# A range with its first value, last value and step, or else one character of the brace syntax.
_BRACE_TOKEN = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?\}|[{},]")


def expand_pattern(
    pattern: str,
    storage: Storage,
    check: Callable[[str, Sequence[str]], None] = lambda *_: None,
) -> list[str]:
    """Return the names that braces list, in that order, and those that globs match, sorted.

    Args:
        pattern: A path or URL. An existing local path is taken literally.
        storage: Lists remote directories.
        check: Called with each glob and its matches.
    """
    if "://" not in pattern:
        pattern = os.path.expanduser(pattern)
        if os.path.lexists(pattern):
            return [pattern]
    urls = []
    for name in _expand_braces(pattern):
        matches = _expand_glob(name, storage)
        if glob.has_magic(name):
            check(name, matches)
        urls += matches
    return urls


def normalize_url(url: str) -> str:
    """Return a canonical form of the path or URL `url`, for comparisons."""
    if "://" in url:
        return url.rstrip("/")
    return os.path.realpath(url)


def check_no_duplicates(groups: Iterable[Iterable[str]]) -> None:
    """Raise `OptionError` if two `groups`, each one file or a set of parallel files, are equal."""
    counts = Counter(tuple(normalize_url(url) for url in group) for group in groups)
    for group, count in counts.items():
        if count > 1:
            raise OptionError(
                f"{redact_secrets(group[0])} is named twice, so its samples would repeat. "
                "Name it once. To use data more often, give it a weight in a Mix."
            )


def _expand_braces(pattern: str) -> list[str]:
    # braceexpand builds every range in memory before it yields a name, so count them first.
    if _count_names(pattern) > MAX_NAMES:
        raise InputError(f"{redact_secrets(pattern)} names over {MAX_NAMES:,} files. Check it.")
    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        # An unbalanced brace is part of the name.
        return [pattern]


def _count_names(pattern: str) -> int:
    """Return how many names the braces expand to, or an upper bound if they are unbalanced."""
    # For each open brace, the number of names of each of its alternatives so far.
    stack = [[1]]
    for match in _BRACE_TOKEN.finditer(pattern):
        if match[1]:
            stack[-1][-1] *= _count_range(*match.groups())
        elif match[0] == "{":
            stack.append([1])
        elif len(stack) > 1 and match[0] == ",":
            stack[-1].append(1)
        elif len(stack) > 1:
            alternatives = stack.pop()
            stack[-1][-1] *= sum(alternatives)
    return math.prod(map(sum, stack))


def _count_range(first: str, last: str, step: str | None) -> int:
    # A letter and a number make no range, and are kept as text.
    if first.isalpha() != last.isalpha():
        return 1
    if first.isalpha():
        return len(list(braceexpand(f"{{{first}..{last}..{step or 1}}}")))
    # braceexpand treats a step of 0 as 1.
    step_size = int(step or 1) or 1
    return abs(int(last) - int(first)) // step_size + 1


def _expand_glob(pattern: str, storage: Storage) -> list[str]:
    # A web server cannot be listed, and a "?" in its URL starts the query string.
    if pattern.startswith(HTTP_SCHEMES) or not glob.has_magic(pattern) or os.path.lexists(pattern):
        return [pattern]
    if "://" not in pattern:
        matches = glob.glob(pattern, recursive=True)
    else:
        action = f"list {redact_secrets(pattern)}"
        with wrap_storage_errors(action, pattern, storage.options, UnreadableError):
            matches = storage.open_remote(pattern).glob()
    if not matches:
        raise InputError(f"No file matches {redact_secrets(pattern)}. Check the pattern.")
    return sort_matches(matches, pattern)


def sort_matches(names: list[str], pattern: str) -> list[str]:
    """Sort `names` without the suffix of `pattern`, so that `*.de` and `*.en` get one order."""
    suffix = re.split(r"[*?\]]", pattern)[-1]
    return sorted(names, key=lambda name: name.removesuffix(suffix))
