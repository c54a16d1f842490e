"""`Schema` and `Field`: the fields of a dataset's samples, and the standard field names."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, get_args

FieldKind = Literal["tokens", "int", "float", "string", "array"]

SOURCE = "src"
TARGET = "tgt"
LABEL = "label"
INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
PROMPT = "prompt"
CHOSEN = "chosen"
REJECTED = "rejected"
NEGATIVE = "negative"
SCORES = "scores"  # one for each positive, and then for each negative
PREFERENCE_FIELDS = (PROMPT, CHOSEN, REJECTED)
LEARNED_TOKENS_KEY = f"{LOSS_MASK}/ones"  # a key of `Manifest.tokens`
MAX_LENGTH = 2**24
MAX_ID = 2**63 - 1
IGNORE_INDEX = -100  # a label that the loss ignores
TEXT_SUFFIX = "_text"  # of the field that keeps a tokenized field's text

# One item of a pair template: an id, or "A" or "B" for a whole text, with its token type.
TemplateItem = tuple[int | str, int]


def is_negative(name: str) -> bool:
    """Return whether the field `name` holds a negative example for a contrastive loss."""
    return bool(re.fullmatch(r"(hard_)?neg(ative)?(_?\d+)?", name))


def can_be_list(name: str) -> bool:
    """Return whether the field `name` may hold a list of texts: positives or negatives."""
    name = name.removesuffix(TEXT_SUFFIX)
    return name == TARGET or is_negative(name)


def is_preference(names: Collection[str]) -> bool:
    """Return whether a sample with the fields `names` is a preference pair."""
    return CHOSEN in names and REJECTED in names


def find_sides(names: Iterable[str]) -> list[str]:
    """Return those `names` that are the texts of a sample, as opposed to its metadata.

    These are `src`, `tgt` and the negatives of a pair, or the prompt and both responses of a
    preference pair. For any other sample, all fields are returned.
    """
    names = list(names)
    if SOURCE in names or TARGET in names:
        return [name for name in names if name in (SOURCE, TARGET) or is_negative(name)]
    if is_preference(names):
        return [name for name in names if name in PREFERENCE_FIELDS]
    return names


@dataclass(frozen=True)
class Field:
    """The name, type and special ids of one field. The attribute names are stored keys."""

    name: str
    kind: FieldKind
    dtype: str | None = None  # of a float array
    shape: tuple[int, ...] = ()  # of a float array, after its variable first axis
    pad_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    prefix: tuple[int, ...] = ()  # ids that readers put before and after the stored ones
    suffix: tuple[int, ...] = ()
    tag: tuple[int, ...] = ()  # the end of the prefix that a Source has added; never stored
    tokenizer: str | None = None  # a key of the manifest's tokenizers
    labels: tuple[str, ...] = ()  # the class names of an int field, by id
    is_list: bool = False  # each sample has any number of texts, as tokens or as strings
    # Whether a view has it from `add_fields`, and no Source has named it; never stored.
    is_added: bool = dataclasses.field(default=False, repr=False, compare=False)

    @property
    def has_lengths(self) -> bool:
        return self.kind not in ("int", "float")

    @property
    def is_extra(self) -> bool:
        """Whether it is an added field whose name means nothing to a layout."""
        standard_names = (SOURCE, TARGET, LABEL, INPUT_IDS, LOSS_MASK, *PREFERENCE_FIELDS)
        return self.is_added and not (self.name in standard_names or is_negative(self.name))

    @property
    def added_count(self) -> int:
        """The number of ids that readers add to each sample."""
        return len(self.prefix) + len(self.suffix)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits attributes that are not set."""
        data = {key: value for key, value in asdict(self).items() if value not in (None, ())}
        del data["is_added"]
        if not self.is_list:
            del data["is_list"]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Decode `data`, the result of `to_json`. Raise `ValueError` for an invalid value."""
        if data["kind"] not in get_args(FieldKind):
            raise ValueError(f"field {data['name']!r} has the unknown kind {data['kind']!r}")
        tuples = {key: tuple(data.get(key, ())) for key in ("shape", "prefix", "suffix", "labels")}
        field = cls(**{**data, **tuples})
        special_ids = (field.pad_id or 0, field.eos_id or 0, field.unk_id or 0)
        values = (*special_ids, *field.prefix, *field.suffix, *field.shape)
        if not all(type(value) is int and 0 <= value <= MAX_ID for value in values):
            raise ValueError(f"field {field.name!r} has an invalid id or shape")
        return field


@dataclass(frozen=True)
class Schema:
    """The fields of a dataset, and how its tokenizer joins two texts in one row."""

    fields: tuple[Field, ...]
    pair_template: tuple[TemplateItem, ...] = ()
    # Whether `src` followed by `tgt` is the encoding of their concatenated text. None if unknown.
    is_joined: bool | None = None

    @property
    def token_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.kind == "tokens")

    @property
    def sequence_fields(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.kind in ("tokens", "array"))

    @property
    def has_lists(self) -> bool:
        return any(field.is_list for field in self.fields)

    def without_extra_fields(self) -> Schema:
        """Return the schema from which a layout infers the fields that the user has not named.

        An added field is in it only under a standard name, so that adding another changes no run.
        """
        fields = tuple(field for field in self.fields if not field.is_extra)
        return dataclasses.replace(self, fields=fields)

    def get(self, name: str | None) -> Field | None:
        """Return the field `name`, or None if there is none."""
        return next((field for field in self.fields if field.name == name), None)

    def describe(self) -> str:
        """Return the names and kinds of the fields, for messages."""
        return ", ".join(
            f"{field.name} ({'list of ' if field.is_list else ''}{field.kind})"
            for field in self.fields
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        data: dict[str, Any] = {
            "fields": [field.to_json() for field in self.fields],
            "pair_template": self.pair_template,
        }
        if self.is_joined is not None:
            data["is_joined"] = self.is_joined
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Decode `data`, the result of `to_json`."""
        return cls(
            tuple(Field.from_json(field) for field in data["fields"]),
            tuple((item, type_id) for item, type_id in data["pair_template"]),
            data.get("is_joined"),
        )
