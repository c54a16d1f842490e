"""`ColumnMapping`: which input column each field is read from."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self

from shardstream.errors import format_option
from shardstream.format.schema import INPUT_IDS, LABEL, PROMPT, SOURCE, TARGET, find_sides
from shardstream.ingest.chat import COMPLETION, INPUT, MESSAGES
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.unused_keys import find_ignore_matches

# A field with this prefix is merged into another field, and is not stored under its own name.
PART_PREFIX = "+"
ALPACA_INPUT = PART_PREFIX + INPUT
ATTENTION_MASK = PART_PREFIX + "attention_mask"
SCORE = "score"

# Each item is a key, a list index, or None for all items of a list.
type ColumnPath = tuple[str | int | None, ...]
# Returns the path of a dotted name. The flag says whether the path may end at an object.
type PathResolver = Callable[[str, bool], ColumnPath | None]


@dataclass(frozen=True)
class ColumnMapping:
    """The columns to read from every file of a corpus. A column is a name or a number from 1.

    Args:
        fields: The column of each field. It is empty until `ColumnInference` has chosen them.
        label: The column of the class or score.
        is_explicit: Whether the user named `fields`.
        has_chats: Whether some fields are parts of a conversation.
        optional_columns: By field, the columns that complete another field and may be absent.
        filter_columns: By field, the columns that a filter reads and that are not stored.
        templates: By role, the text of a turn, in which `{name}` stands for a column.
        ignore: The keys that the user excludes. Inference does not see them.
        has_sides: False if no field is a text of a sample, as in a file of scores.
    """

    fields: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    label: str | None = None
    is_explicit: bool = False
    has_chats: bool = False
    optional_columns: Mapping[str, str] = field(default_factory=dict)
    filter_columns: Mapping[str, str] = field(default_factory=dict)
    templates: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    has_sides: bool = True

    @property
    def has_label(self) -> bool:
        return self.label is not None

    @property
    def has_inferred_score(self) -> bool:
        """Whether inference made a column of similarity scores the field `label`."""
        return not self.is_explicit and self.fields.get(LABEL, "").casefold() == SCORE

    @property
    def is_continued(self) -> bool:
        """Whether the sides are TRL's `prompt` and `completion`, which are one text."""
        sides = [self.fields.get(side, "").casefold() for side in (SOURCE, TARGET)]
        return not self.is_explicit and sides == [PROMPT, COMPLETION]

    @property
    def stored_columns(self) -> dict[str, str]:
        columns = dict(self.fields)
        if self.label is not None:
            columns[LABEL] = self.label
        return columns

    @property
    def all_columns(self) -> dict[str, str]:
        """By field, every column that is read."""
        return {**self.stored_columns, **self.filter_columns, **self.optional_columns}

    def is_chat_part(self, name: str) -> bool:
        return self.has_chats and (name == MESSAGES or name.startswith(PART_PREFIX))

    def is_side(self, name: str) -> bool:
        if self.has_chats:
            return self.is_chat_part(name)
        return self.has_sides and name in find_sides(self.fields)

    def is_optional(self, name: str) -> bool:
        return name in self.optional_columns or name == ATTENTION_MASK

    def is_ignored(self, column: str) -> bool:
        return bool(find_ignore_matches(column, self.ignore))

    def get_chat_parts(self, names: Iterable[str]) -> dict[str, str]:
        """Return the part name of each field in `names` that belongs to the conversation."""
        return {name: name.removeprefix(PART_PREFIX) for name in names if self.is_chat_part(name)}

    def with_optional_columns(self, candidates: Mapping[str, str]) -> Self:
        """Return a copy with the `candidates` whose field and column are not yet in use."""
        used_columns = {*self.optional_columns.values(), *self.fields.values()}
        optional_columns = dict(self.optional_columns)
        for name, column in candidates.items():
            is_available = column not in used_columns and not self.is_ignored(column)
            if is_available and name not in self.fields:
                optional_columns[name] = column
        return replace(self, optional_columns=optional_columns)

    def _with_attention_mask(self) -> Self:
        # The attention mask is read to remove padding, unless the user stores it as a field.
        columns = self.fields.values()
        if INPUT_IDS not in columns or "attention_mask" in columns:
            return self
        optional_columns = {**self.optional_columns, ATTENTION_MASK: "attention_mask"}
        return replace(self, optional_columns=optional_columns)

    def find_indices(self, names: Sequence[str], location: str, hint: str = "") -> dict[str, int]:
        """Return the index in `names` of each field's column. `hint` extends an error's remedy."""
        indices = {}
        for name, column in self._with_attention_mask().all_columns.items():
            matches = match_column(column, names)
            if len(matches) > 1:
                raise ColumnError(
                    f"{location} has several columns named {column!r}.", remedy="Rename one."
                )
            # A name takes precedence over a number, since a header may consist of digits.
            if matches:
                indices[name] = matches[0]
            elif column.isdecimal() and 1 <= int(column) <= len(names):
                indices[name] = int(column) - 1
            elif not self.is_optional(name):
                raise ColumnError(
                    f"{location} has no column {column!r}.",
                    remedy=f"Its columns are: {format_names(names)}. Choose from those{hint}.",
                )
        return indices

    def find_paths(
        self, leaf_paths: Sequence[ColumnPath], location: str, resolve_path: PathResolver
    ) -> dict[str, ColumnPath]:
        """Return the path of each field's column, in a format with nested records.

        `resolve_path` finds the columns that are not in `leaf_paths`, such as whole lists.
        """
        mapping = self._with_attention_mask()
        leaf_names = [format_path(path) for path in leaf_paths]
        unresolved = {
            column: mapping.is_chat_part(name)
            for name, column in mapping.all_columns.items()
            if not match_column(column, leaf_names)
        }
        paths = list(leaf_paths)
        for column, may_be_object in unresolved.items():
            path = resolve_path(column, may_be_object)
            if path:
                paths.append(path)
        indices = mapping.find_indices([format_path(path) for path in paths], location)
        return {name: paths[index] for name, index in indices.items()}


def match_column(column: str, names: Sequence[str]) -> list[int]:
    """Return the indices of `column` in `names`, ignoring case if there is no exact match."""
    exact_matches = [index for index, name in enumerate(names) if name == column]
    if exact_matches:
        return exact_matches
    return [index for index, name in enumerate(names) if name.casefold() == column.casefold()]


def format_path(path: ColumnPath) -> str:
    """Return the dotted name of `path`, in which list items are numbered from 1."""
    keys = []
    for key in path:
        if isinstance(key, int):
            keys.append(str(key + 1))
        elif key is not None:
            keys.append(str(key))
    return ".".join(keys)


def format_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.60}" or "(no name)" for name in names[:40]) or "none"


def format_fields_option(fields: Mapping[str, str | int], label: str | None = None) -> str:
    """Return a reference to the options that select these columns, for an error message."""
    keywords = f"fields={dict(fields)!r}"
    flags = [f"--field {name}={shlex.quote(str(column))}" for name, column in fields.items()]
    if label is not None:
        keywords += f", label={label!r}"
        flags.append(f"--label {shlex.quote(label)}")
    return format_option(keywords, flag=" ".join(flags))


def format_type_option(name: str, type_name: str) -> str:
    """Return a reference to the option that sets a field's type, for an error message."""
    return format_option("types", {name: type_name}, flag=f"--type {name}={type_name}")
