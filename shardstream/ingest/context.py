"""The input of every format's reader: the user's options, and the state of inference."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from shardstream.ingest.inference.columns import ColumnInference
from shardstream.ingest.inference.mapping import ColumnMapping
from shardstream.ingest.stats import ReadStats

type Padding = int | Literal["keep"] | None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The validated options of `Corpus.records`, apart from those that select columns."""

    encoding: str | None = None
    ids: bool = False
    classes: Sequence[str] | None = None
    padding: Padding = None
    line_numbers: bool = False
    max_bad_fraction: float | None = None  # None: the first bad record raises
    delimiter: str | None = None
    quoted: bool | None = None
    skip_rows: int = 0
    sheet: str | None = None
    ignores_all_keys: bool = False  # set internally, where nothing is learned from the records
    tracks_locations: bool = False  # set by a writer that lists the dropped records

    @property
    def text_encoding(self) -> str:
        return self.encoding or "utf-8"


@dataclass
class FieldTypes:
    """The declared and inferred types of the fields. `type_inference.py` updates it."""

    scalar_types: dict[str, str] = field(default_factory=dict)  # "int", "float" or "string"
    text_fields: set[str] = field(default_factory=set)  # text, even where a value is a number
    possible_id_fields: set[str] = field(default_factory=set)  # floats, or ids such as 1.10
    is_list: dict[str, bool] = field(default_factory=dict)
    are_sides_checked: bool = False


@dataclass
class PaddingState:
    """The state inferred from the first pre-tokenized records. `padding.py` updates it."""

    is_causal: bool | None = None  # whether `labels` only marks which `input_ids` are learned
    pad_id: int | None = None
    is_checked: bool = False


@dataclass(frozen=True)
class ReadContext:
    """The state that a corpus's files share, so that inference from the first applies to all."""

    options: ReadOptions
    columns: ColumnInference
    types: FieldTypes = field(default_factory=FieldTypes)
    padding: PaddingState = field(default_factory=PaddingState)
    stats: ReadStats = field(default_factory=ReadStats)

    @property
    def mapping(self) -> ColumnMapping:
        return self.columns.mapping

    def create_stats(self) -> ReadStats:
        return ReadStats(
            self.options.max_bad_fraction,
            dropped_records=[] if self.options.tracks_locations else None,
            ignore=self.mapping.ignore,
            ignores_all_keys=self.options.ignores_all_keys,
        )

    def fork(self, mapping: ColumnMapping) -> Self:
        """Return a copy with `mapping`, whose inference and stats are independent of this one's."""
        return replace(
            self,
            columns=self.columns.with_mapping(mapping),
            types=copy.deepcopy(self.types),
            padding=copy.copy(self.padding),
            stats=self.create_stats(),
        )
