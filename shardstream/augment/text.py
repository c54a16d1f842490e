"""A user's function of a text, whose result is tokenized again."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
lazy import pyarrow as pa

# A fork runs the later handler first, so this import makes it take `_tokenizer_lock` before the
# lock of `load_kernels`. A thread that encodes takes them in that order too.
import shardstream.plan.kernel_loading  # noqa: F401
from shardstream.augment.base import Augment, BlockFunction, Fallback, SampleSeeds
from shardstream.errors import InputError, OptionError
from shardstream.format.block import Block, Column
from shardstream.format.schema import LOSS_MASK, SOURCE, TEXT_SUFFIX, Field, Schema
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

type TextFunction = Callable[[str, np.random.Generator], str]

# A tokenizer need not be thread-safe, and two threads may load windows of one dataset.
_tokenizer_lock = threading.Lock()
os.register_at_fork(
    before=_tokenizer_lock.acquire,
    after_in_parent=_tokenizer_lock.release,
    after_in_child=_tokenizer_lock.release,
)
_log = logging.getLogger("shardstream")


@dataclass(frozen=True)
class TextAugmentation(Augment):
    """Changes a sample's text, and tokenizes the result with the dataset's tokenizer.

    The text is the kept text, or else the decoded ids. A text is used only if it encodes to exactly
    the stored ids, and decoded ids only if none is unknown. Any other sample keeps its ids, as does
    one whose text `function` returns unchanged.

    Args:
        function: Takes a text and a NumPy generator, and returns the new text. The generator is
            seeded for the sample, and starts in the same state for each of its fields.
        fields: The token fields to change. By default `src`, or else the only one that reaches the
            model.
    """

    function: TextFunction
    _: KW_ONLY
    fields: Sequence[str] | None = None
    reads_all_fields = True  # for the kept text
    reads_text = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(
                "TextAugmentation takes a function of a text and a generator, got "
                f"{self.function!r:.60}."
            )
        # As for a function of a sample, users set this option as an attribute.
        object.__setattr__(self, "growth", float(getattr(self.function, "growth", 0)))

    @property
    def fallback(self) -> Fallback:
        # A text without noise is valid data, and better than a truncated one.
        return Fallback(allows_stored=True, avoids_truncation=True)

    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        if schema.is_joined:
            raise OptionError(
                "TextAugmentation needs fields that were tokenized separately, and the dataset was "
                "written with a separator, which is part of its stored ids. Write it without one, "
                "and pass Causal(separator=[...])."
            )
        kept_names = [
            field.name
            for field in schema.fields
            if field.kind == "string" and field.name.endswith(TEXT_SUFFIX)
        ]
        augmenters = []
        for field in self._select_fields(schema, used_names):
            tokenizer = load_tokenizer(field)
            if tokenizer.kind == "vocabulary":
                raise OptionError(
                    f"TextAugmentation must tokenize {field.name!r} again, and the dataset keeps "
                    f"only the tokens of {tokenizer.name}, not how text is split into them. Write "
                    "it with a SentencePiece model or a tokenizer.json."
                )
            augmenters.append(_FieldAugmenter(self.function, field, tokenizer, kept_names))
        return _BlockAugmenter(augmenters)

    def _select_fields(self, schema: Schema, used_names: Sequence[str]) -> list[Field]:
        fields = {field.name: field for field in schema.token_fields if field.name in used_names}
        if isinstance(self.fields, str):
            names = [self.fields]
        elif self.fields is not None:
            names = list(dict.fromkeys(self.fields))
        elif len(fields) == 1:
            names = list(fields)
        else:
            names = [SOURCE]
        # A stored mask has one value for each id, and would not match other ids.
        changes_masked_ids = LOSS_MASK in fields and (names != [SOURCE] or len(fields) == 2)
        if changes_masked_ids or not names or not set(names) <= fields.keys():
            raise OptionError(
                f"TextAugmentation needs token fields with no loss mask, got fields={names}, and "
                f"the model gets {list(used_names)}."
            )
        return [fields[name] for name in names]


@dataclass(frozen=True)
class _BlockAugmenter:
    augmenters: Sequence[_FieldAugmenter]

    def __call__(self, block: Block, seeds: SampleSeeds) -> Block:
        augmented = dict(block)
        for augmenter in self.augmenters:
            augmented |= augmenter.augment_block(augmented, seeds)
        return augmented


class _FieldAugmenter:
    """Applies `function` to the text of `field`, which one of `kept_names` may hold."""

    def __init__(
        self, function: TextFunction, field: Field, tokenizer: Any, kept_names: Sequence[str]
    ) -> None:
        self._function = function
        self._field = field
        self._tokenizer = tokenizer
        # A Source that renames a field does not rename its text, so every kept text is tried.
        self._kept_names = sorted(kept_names, key=lambda name: name != field.name + TEXT_SUFFIX)
        self._has_warned = False

    def augment_block(self, block: Block, seeds: SampleSeeds) -> Block:
        """Return the columns of `block` that change: the ids, and any kept text of theirs."""
        texts, origins = self._recover_texts(block)
        changed_rows = []
        new_texts = []
        for row, (text, rng) in enumerate(zip(texts, seeds.iter_generators(), strict=True)):
            if text is None:
                continue
            new_text = self._function(text, rng)
            if not isinstance(new_text, str):
                raise InputError(
                    f"The function of TextAugmentation must return a string, got {new_text!r:.60} "
                    f"for sample {seeds.indices[row]:,}."
                )
            if new_text != text:
                changed_rows.append(row)
                new_texts.append(new_text)
        if not changed_rows:
            return {}

        rows = np.array(changed_rows)
        name = self._field.name
        columns = {name: block[name].replace(rows, self._encode_texts(new_texts))}
        # A later augmentation in a list must find the text of the new ids.
        for origin, kept_name in enumerate(self._kept_names):
            positions = np.flatnonzero(origins[rows] == origin)
            if len(positions):
                new_column = _build_string_column([new_texts[i] for i in positions.tolist()])
                columns[kept_name] = block[kept_name].replace(rows[positions], new_column)
        return columns

    def _recover_texts(self, block: Block) -> tuple[list[str | None], Array]:
        """Return each row's text or None, and its index in `_kept_names` or else -1."""
        ids = block[self._field.name]
        texts = np.full(len(ids), None, object)
        origins = np.full(len(ids), -1)
        for origin, kept_name in enumerate(self._kept_names):
            rows = np.flatnonzero(origins < 0)
            candidates = block[kept_name].take(rows).to_strings()
            is_exact = self._find_exact_texts(candidates, ids.take(rows))
            texts[rows[is_exact]] = np.array(candidates, object)[is_exact]
            origins[rows[is_exact]] = origin

        # The placeholder of an unknown token may encode to that token again, but is not its text.
        unknown_counts = np.diff(compute_offsets(ids.values == self._field.unk_id)[ids.bounds])
        rows = np.flatnonzero((origins < 0) & (unknown_counts == 0))
        remaining_ids = ids.take(rows)
        values = remaining_ids.values.tolist()
        starts = remaining_ids.bounds[:-1].tolist()
        stops = remaining_ids.bounds[1:].tolist()
        decode = self._tokenizer.decode
        candidates = [decode(values[start:stop]) for start, stop in zip(starts, stops, strict=True)]
        is_exact = self._find_exact_texts(candidates, remaining_ids)
        texts[rows[is_exact]] = np.array(candidates, object)[is_exact]
        skipped_count = int(np.count_nonzero(origins < 0) - np.count_nonzero(is_exact))
        self._warn_once(skipped_count, len(ids))
        return texts.tolist(), origins

    def _find_exact_texts(self, texts: Sequence[str], ids: Column) -> Array:
        """Return which of `texts` encode to their row of `ids`."""
        if not texts:
            return np.zeros(0, bool)
        encoded = self._encode_texts(texts)
        is_exact: Array = np.diff(encoded.bounds) == np.diff(ids.bounds)
        comparable = ids.filter(is_exact)
        mismatch_sums = compute_offsets(encoded.filter(is_exact).values != comparable.values)
        is_exact[np.flatnonzero(is_exact)] = np.diff(mismatch_sums[comparable.bounds]) == 0
        return is_exact

    def _encode_texts(self, texts: Sequence[str]) -> Column:
        with _tokenizer_lock:
            column = self._tokenizer.encode(pa.array(texts, pa.large_string()))
        values = column.values
        unk_id = self._tokenizer.get_role_id("unk")
        # The write may have had another id for unknown tokens.
        if unk_id is not None and self._field.unk_id not in (None, unk_id):
            values = np.where(values == unk_id, np.int64(self._field.unk_id or 0), values)
        return Column(downcast_unsigned(values), downcast_unsigned(np.diff(column.bounds)))

    def _warn_once(self, skipped_count: int, sample_count: int) -> None:
        if not skipped_count or self._has_warned:
            return
        self._has_warned = True
        _log.warning(
            "TextAugmentation leaves %r unchanged in some samples (%.1f%% of those just read): "
            "their ids have unknown or special tokens, or do not decode exactly. For those with "
            "unknown tokens, write the dataset with keep_text.",
            self._field.name,
            100 * skipped_count / sample_count,
        )


def _build_string_column(texts: Sequence[str]) -> Column:
    encoded = [text.encode() for text in texts]
    lengths = np.fromiter(map(len, encoded), np.uint32, len(encoded))
    return Column(np.frombuffer(b"".join(encoded), np.uint8), lengths)
