"""The errors that callers catch, and how their messages name options.

An error has the fields `location`, `problem` and `remedy`. Code that needs a part of a message
reads a field, and never parses `str(error)`.

A message never spells out a flag. It calls `format_option`, so that `str(error)` shows the Python
keyword and the command line shows the flag:

    raise InputError(
        "the record has 3 cells, not 2.",
        location="train.tsv, line 7",
        remedy=f"To skip it, pass {format_option('skip_bad', True)}.",
    )

    Python:        train.tsv, line 7: the record has 3 cells, not 2. To skip it, pass skip_bad=True.
    Command line:  train.tsv, line 7: the record has 3 cells, not 2. To skip it, pass --skip-bad.

The fields and `message` keep both spellings, also when pickled. To wrap an error, call
`with_location` or interpolate `error.message`; `f"{error}"` keeps only the Python spelling.
"""

import copy
import math
import operator
import re
import shlex
from collections.abc import Collection
from typing import Any, Self

# The delimiters are Unicode noncharacters, which are reserved for a program's internal use.
# A quoted input may contain them too, so a match never spans a second opening delimiter.
_OPTION_PATTERN = re.compile("\ufdd0(?P<keyword>[^\ufdd0]*?)\ufdd1(?P<flag>[^\ufdd0]*?)\ufdd2")


def format_option(keyword: str, value: object = None, *, flag: str | None = None) -> str:
    """Return a reference to an option, to interpolate into the message of a `ShardstreamError`.

    Args:
        keyword: The Python keyword. The flag is derived from it: `max_bad` gives `--max-bad`.
        value: The value to suggest, if any. True gives the bare flag, and False its `--no-` form.
        flag: The whole command-line text, if it cannot be derived. `keyword` may then be any
            Python text, as in `format_option('mode="overwrite"', flag="--overwrite")`.
    """
    if flag is None:
        flag = _derive_flag(keyword, value)
    if value is not None:
        keyword = f"{keyword}={value!r}"
    return f"\ufdd0{keyword}\ufdd1{flag}\ufdd2"


def _derive_flag(keyword: str, value: object) -> str:
    name = keyword.replace("_", "-")
    if value is None or value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    return f"--{name} {shlex.quote(str(value))}"


def render_keywords(text: str) -> str:
    """Replace each result of `format_option` in `text` with its Python spelling."""
    return _OPTION_PATTERN.sub(r"\g<keyword>", text)


def render_flags(text: str) -> str:
    """Replace each result of `format_option` in `text` with its command-line spelling."""
    return _OPTION_PATTERN.sub(r"\g<flag>", text)


class ShardstreamError(Exception):
    """The base of every error that shardstream raises on purpose.

    Only `problem` is required, because a DataLoader rebuilds a worker's error from one string.

    Args:
        problem: What is wrong, with the offending value.
        location: Where, such as a file and a line number.
        remedy: What the user can do about it.
    """

    def __init__(self, problem: str = "", *, location: str = "", remedy: str = "") -> None:
        self.problem = problem
        self.location = location
        self.remedy = remedy
        # Not a property: if the class had `message`, torch would pass it to __init__ as a keyword.
        self.message = self._join_fields()
        super().__init__(render_keywords(self.message))

    def _join_fields(self) -> str:
        """Return the whole message, in which the option references are not yet rendered."""
        text = self.problem
        if self.location:
            text = f"{self.location}: {text}"
        if self.remedy:
            text = f"{text} {self.remedy}"
        return text

    @property
    def names_option(self) -> bool:
        """Whether the message contains a result of `format_option`."""
        return _OPTION_PATTERN.search(self.message) is not None

    def with_location(self, location: str) -> Self:
        """Return a copy whose location starts with `location`."""
        if self.location:
            location = f"{location}: {self.location}"
        return self._replace_fields(location=location)

    def with_remedy(self, remedy: str) -> Self:
        """Return a copy that has `remedy` instead of the current one."""
        return self._replace_fields(remedy=remedy)

    def _replace_fields(self, **fields: str) -> Self:
        error = copy.copy(self)
        vars(error).update(fields)
        error.message = error._join_fields()
        error.args = (render_keywords(error.message),)
        return error


class InputError(ShardstreamError, ValueError):
    """A sample, a corpus file or a tokenizer cannot be used."""


class OptionError(ShardstreamError, ValueError):
    """The options contradict each other or the data."""


class StorageError(ShardstreamError, OSError):
    """A file could not be read or written."""


# StorageError comes first so that `__new__` is OSError's. Dask's tblib calls it to unpickle.
class UnreadableError(StorageError, InputError):
    """A corpus file could not be read. It may well be readable when the write is run again."""


class InaccessiblePathError(UnreadableError):
    """A worker cannot access a path that the writer can. The writer handles this error."""


class DatasetNotFoundError(StorageError, FileNotFoundError):
    """There is no committed dataset at the location."""


class DatasetExistsError(StorageError, FileExistsError):
    """A dataset exists at the location, and the mode is neither append nor overwrite."""


class CommitConflictError(ShardstreamError):
    """Another writer has committed first."""


class DamagedDataError(ShardstreamError):
    """A file of a dataset is missing, or is not what was written."""


class StateError(ShardstreamError, ValueError):
    """A saved state does not belong to this data or these options."""


class VersionError(ShardstreamError):
    """The data was stored by a newer version of shardstream."""


def validate_int(name: str, value: Any, min_value: int, max_value: float = math.inf) -> int:
    """Return `value` as a plain int. Raise `OptionError` if it is no integer, or out of range.

    Args:
        name: The name of the option, for the message.
        value: Any integer type except bool.
        min_value: The inclusive minimum.
        max_value: The inclusive maximum.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < min_value:
        raise OptionError(f"{name} must be an integer, {min_value} or more, got {value!r}.")
    if value > max_value:
        raise OptionError(f"{name} must be at most {max_value}, got {value!r}.")
    return operator.index(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `OptionError` unless `value`, of the option `name`, is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        expected = " or ".join(repr(choice) for choice in choices)
        raise OptionError(f"{name} must be {expected}, got {value!r}.")
