"""The options that decide which samples share a batch, and in what order batches come."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

import numpy as np

from shardstream.errors import OptionError, check_choice, validate_int
from shardstream.plan.concatenated import ConcatenatedShape
from shardstream.plan.packed import PackedShape
from shardstream.plan.padded import PaddedShape
from shardstream.plan.padding_free import Budgets, PaddingFreeShape
from shardstream.plan.rules import OrderRules
from shardstream.plan.shape import BatchShape
from shardstream.ragged import Array

TooLong = Literal["truncate", "drop", "split"]
WINDOW_BYTES = 32 * 2**20
_MAX_GLOBAL_BATCHES = 2**16
# With `coarse_buckets`, this percentage of the samples is batched at random. Including the longest
# ones would leave those batches few rows.
_FIRST_CLASS_PERCENT = 90
# A length that no row approaches, and with which arithmetic fits in 32 bits.
NO_LIMIT = 2**30
# Padding up to these sizes is allocated whatever the data is.
_MAX_PADDED_WIDTH = 2**24
_MAX_ROWS_MULTIPLE = 2**20
# A state always records these options, and any other only where it differs from its default.
_ALWAYS_RECORDED = (
    *("max_tokens", "batch_size", "shuffle", "seed", "max_length", "too_long", "drop_last"),
    *("window_bytes", "pad_to_multiple_of"),
)
_NEVER_RECORDED = (
    *("rules", "first_class_width", "requested_max_length"),
    *("budgets", "max_packed_samples"),
)


@dataclass(frozen=True)
class BatchingConfig:
    """The validated batching options, after the layout has adjusted them.

    The fields without a comment are the keywords of `ShardDataset`, `Mix` or a layout. Field names
    are keys of saved states (`to_json`), so they must not change.
    """

    max_tokens: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    max_length: int | None = None
    too_long: TooLong = "truncate"
    drop_last: bool = False
    window_bytes: int = WINDOW_BYTES
    pad_to_multiple_of: int = 1
    # The only widths that tensors may have, in increasing order.
    pad_to: tuple[int, ...] = ()
    # Whether a row holds several samples.
    pack: bool = False
    # If samples continue across rows: the user's `max_length`, which then limits no sample.
    row_length: int | None = None
    # Whether each side of a batch is one row of samples end to end.
    padding_free: bool = False
    # None means True, unless the layout decides otherwise.
    bucket: bool | None = None
    balance: bool = False
    global_batches: int | None = None
    rows_multiple_of: int = 1
    one_source_per_batch: bool = False
    no_duplicates: bool = False
    # `max_tokens` has already been divided by this.
    rows_per_sample: int = 1
    # Whether the loss may compare the rows of a batch.
    is_contrastive: bool = False
    # Whether samples are sorted by `compute_length_classes` alone.
    coarse_buckets: bool = False
    # The largest width in length class 0, which the planner derives from the data.
    first_class_width: int = 1
    # With `padding_free`: the limits of a batch, which the planner derives from the data.
    budgets: Budgets | None = None
    # With `pack`: the maximum number of samples in a batch, if the dataset gives it.
    max_packed_samples: int | None = None
    # The user's `max_length`, if it was above `NO_LIMIT`.
    requested_max_length: int | None = None
    rules: OrderRules = field(default_factory=OrderRules)

    def __post_init__(self) -> None:
        self._normalize_integers()
        check_choice("too_long", self.too_long, get_args(TooLong))
        self._check_combinations()
        validate_int("pad_to_multiple_of", self.pad_to_multiple_of, 1, _MAX_PADDED_WIDTH)
        validate_int("rows_multiple_of", self.rows_multiple_of, 1, _MAX_ROWS_MULTIPLE)
        self.shape.validate_options()

    def _normalize_integers(self) -> None:
        """Validate the integer options, and store them as Python integers, which JSON accepts."""
        for name in ("max_tokens", "batch_size", "max_length"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_int(name, getattr(self, name), 1))
        object.__setattr__(self, "seed", validate_int("seed", self.seed, 0))
        for name in ("window_bytes", "pad_to_multiple_of", "rows_multiple_of"):
            object.__setattr__(self, name, validate_int(name, getattr(self, name), 1))
        # The `model_max_length` of many tokenizers is this large.
        if (self.max_length or 0) > NO_LIMIT:
            object.__setattr__(self, "requested_max_length", self.max_length)
            object.__setattr__(self, "max_length", NO_LIMIT)
        if self.global_batches is not None:
            value = validate_int("global_batches", self.global_batches, 1, _MAX_GLOBAL_BATCHES)
            object.__setattr__(self, "global_batches", value)

    def _check_combinations(self) -> None:
        if self.too_long == "split" and (self.max_length or 0) < 3:
            raise OptionError('too_long="split" needs a max_length of 3 or more.')
        if self.balance and self.global_batches:
            raise OptionError("global_batches balances the ranks by itself. Leave out balance.")
        if (self.matches_work or self.one_source_per_batch) and not self.yields_batches:
            raise OptionError(
                "balance, global_batches and one_source_per_batch need max_tokens or batch_size."
            )
        if not self.max_tokens and (self.batch_size or 0) % self.rows_multiple_of:
            raise OptionError(
                f"batch_size={self.batch_size} is no multiple of "
                f"rows_multiple_of={self.rows_multiple_of}. Change one of them."
            )

    def validate_drop_last(self) -> None:
        """Raise if `drop_last` does not apply. The layout must have adjusted the options."""
        if self.drop_last and self.sizes_by_length and not self.padding_free:
            raise OptionError(
                "drop_last requires padding_free=True or a fixed number of samples per batch, "
                "which max_tokens and packing do not give. Omit drop_last: every rank takes the "
                "same number of steps without it."
            )

    def validate_padded_width(self, width: int) -> None:
        """Raise if `width`, to which every row is padded, is too large to allocate."""
        if width > _MAX_PADDED_WIDTH:
            raise OptionError(
                f"Every row would be padded to {self.requested_max_length or width:,} tokens, and "
                f"the limit is {_MAX_PADDED_WIDTH:,}. Set max_length or shapes to the model's "
                "context length."
            )

    @property
    def shape(self) -> BatchShape:
        if self.padding_free:
            return PaddingFreeShape(self)
        if self.concatenates:
            return ConcatenatedShape(self)
        if self.pack:
            return PackedShape(self)
        return PaddedShape(self)

    @property
    def concatenates(self) -> bool:
        """Whether samples continue across rows."""
        return self.row_length is not None

    @property
    def matches_work(self) -> bool:
        """Whether a batch's work determines its step."""
        return bool(self.balance or self.global_batches)

    @property
    def yields_batches(self) -> bool:
        return bool(self.max_tokens or self.batch_size)

    @property
    def fixed_rows(self) -> int | None:
        """The rows in every full batch, if that is fixed. The plan counts a sample as one row."""
        if self.sizes_by_length or self.one_source_per_batch:
            return None
        return self.batch_size or 1

    @property
    def sizes_by_length(self) -> bool:
        """Whether the lengths of its samples decide how many a batch holds."""
        return bool(self.max_tokens) or not self.shape.has_row_per_sample

    @property
    def buckets(self) -> bool:
        """Whether samples are sorted by length before they are batched."""
        if self.bucket is False or self.padding_free or self.concatenates:
            return False
        return bool(self.sizes_by_length or (self.batch_size and self.shuffle))

    @property
    def separates_texts(self) -> bool:
        """Whether samples are swapped between batches, so that no text occurs twice in one."""
        return self.no_duplicates and (self.shuffle or self.buckets or self.padding_free)

    @property
    def separates_steps(self) -> bool:
        """Whether no text may occur twice in a step. A loss that gathers needs `drop_last`."""
        return self.is_contrastive and self.separates_texts and self.drop_last

    def compute_max_rows(self, width: int) -> int:
        """Return the maximum number of rows in a batch of `width`, or 0 if there is no budget."""
        limits = []
        if self.batch_size:
            limits.append(self.batch_size)
        if self.max_tokens:
            limits.append(self.max_tokens // width)
        return int(self.round_row_counts(min(limits, default=0)))

    def round_row_counts(self, row_counts: Any) -> Array:
        """Round `row_counts` down to a multiple of `rows_multiple_of`, but never to 0."""
        multiple = self.rows_multiple_of
        # Unlike `np.where`, this accepts Python integers beyond int64.
        return np.asarray(row_counts - row_counts % multiple * (row_counts >= multiple))

    def adapt_to_max_cost(self, cost: int) -> BatchingConfig:
        """Return the options for data whose longest sample has `cost`.

        With `bucket=False` any batch may hold that sample, so `max_tokens` becomes a batch size.
        """
        if self.padding_free or self.concatenates:
            return self
        width = int(self.compute_widths(np.array([cost]))[0])
        if self.bucket is not False or not self.max_tokens or width > self.max_tokens:
            return self
        return replace(
            self, max_tokens=None, batch_size=self.compute_max_rows(width), rows_multiple_of=1
        )

    def are_kept(self, costs: Array, min_cost: int = 0) -> Array:
        """Return a mask of the `costs` to keep. Those under `min_cost` mark unusable samples."""
        is_kept: Array = costs >= min_cost
        if self.max_length and self.too_long == "drop":
            is_kept &= costs <= self.max_length
        return is_kept

    def compute_widths(self, lengths: Array) -> Array:
        """Return the tensor width for each of `lengths`, after truncation and padding."""
        widths: Array = np.clip(lengths, 1, self.max_length or NO_LIMIT)
        if self.pad_to:
            allowed = np.array(self.pad_to, widths.dtype)
            widths = np.maximum(widths, allowed.take(allowed.searchsorted(widths), mode="clip"))
        if self.pad_to_multiple_of > 1:
            widths += -widths % self.pad_to_multiple_of
        return widths

    def adapt_to_histogram(self, counts: Array) -> BatchingConfig:
        """Return the options with the `first_class_width` for the histogram `counts`."""
        if not (self.coarse_buckets and self.max_tokens):
            return self
        cost = counts.cumsum().searchsorted(counts.sum() * _FIRST_CLASS_PERCENT // 100)
        width = int(self.compute_widths(np.array([cost]))[0])
        if self.batch_size:
            # Up to this width `batch_size` is the limit, so a narrower class saves no rows.
            width = max(width, min(self.max_tokens // self.batch_size, NO_LIMIT))
        return replace(self, first_class_width=width)

    def compute_length_classes(self, widths: Array) -> Array:
        """Return 0 for `widths` up to `first_class_width`, and 1 more for each doubling."""
        # The exponent from `frexp` is the bit length of an integer.
        return np.asarray(np.frexp((widths.astype(np.int64) - 1) // self.first_class_width)[1])

    def to_json(self) -> dict[str, Any]:
        """Return the `options` of a state. A new field at its default changes no state."""
        values = {name: getattr(self, name) for name in _ALWAYS_RECORDED}
        for option in fields(self):
            value = getattr(self, option.name)
            if option.name not in _NEVER_RECORDED and value != option.default:
                values[option.name] = list(value) if isinstance(value, tuple) else value
        if self.max_length == NO_LIMIT:
            values["max_length"] = self.requested_max_length or NO_LIMIT
        # bucket=True gives the default order, or else `coarse_buckets` records the difference.
        if self.bucket:
            del values["bucket"]
        return values
