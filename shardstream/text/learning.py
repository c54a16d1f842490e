"""Learns a vocabulary from a corpus: words by counting, and subwords from a random sample."""

import io
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from shardstream.errors import InputError, OptionError, check_choice, format_option, validate_int
from shardstream.format.schema import LABEL, TEXT_SUFFIX, find_sides
from shardstream.ingest.arrow_types import is_text_list
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.strings import is_blank
from shardstream.storage.directory import Location
from shardstream.text.splitters import make_word_splitter
from shardstream.text.vocabulary import SHARED_NAMESPACE, Split, Vocabulary

# Sampled texts are truncated to this length, which bounds the sample's memory.
_MAX_TEXT_CHARACTERS = 1024
_TEXTS_PER_SLICE = 10_000
_log = logging.getLogger("shardstream")


def _iter_texts(corpus: Iterable[pa.Table], separate: bool) -> Iterator[tuple[str, str, pa.Array]]:
    """Yield the namespace, the field name and the texts of each text column of each table."""
    has_text = False
    for table in corpus:
        for field in find_sides(table.column_names):
            texts = table[field]
            # A dataset that was written with `keep_text` has the text next to the ids.
            if field + TEXT_SUFFIX in table.column_names and pa.types.is_list(texts.type):
                texts = table[field + TEXT_SUFFIX]
            if is_text_list(texts):
                texts = pc.list_flatten(texts)
            if field != LABEL and texts.type in (pa.string(), pa.large_string()):
                has_text = True
                namespace = field if separate else SHARED_NAMESPACE
                yield namespace, field, texts.combine_chunks()
    if not has_text:
        raise InputError("The corpus contains no text to learn from. Check its columns.")


def learn_words(
    corpus: Iterable[pa.Table],
    *,
    size: int | None = None,
    min_count: int = 1,
    separate: bool = False,
    lowercase: bool = False,
    split: Split = "whitespace",
    reserved: Sequence[str] = (),
) -> Vocabulary:
    """Return a vocabulary of a corpus's words, by descending frequency, ties in sorted order.

    Args:
        corpus: A `Corpus`.
        size: The maximum number of tokens in a namespace, including special and reserved ones.
        min_count: Omit words that occur fewer times than this.
        separate: Create one namespace for each field, instead of one named "tokens".
        lowercase: Lowercase words, both here and when the vocabulary encodes text.
        split: "whitespace", "character", or a function from text to words, such as spaCy's.
        reserved: Tokens that get the first ids, whether or not they occur.
    """
    validate_int("min_count", min_count, 1)
    if size is not None:
        fixed_token_count = len(Vocabulary().extend(reserved))
        validate_int("size", size, fixed_token_count + 1)
    splitter = make_word_splitter(split, lowercase)
    counters: dict[str, Counter[str]] = {}
    for name, _, texts in _iter_texts(corpus, separate):
        words, counts = splitter(texts).flatten().value_counts().flatten()
        table_counts = dict(zip(words.to_pylist(), counts.to_pylist(), strict=True))
        counters.setdefault(name, Counter()).update(table_counts)

    vocabulary = Vocabulary(split=split, lowercase=lowercase)
    for name, counter in counters.items():
        namespace = vocabulary.extend(reserved, name, padded=True)
        ranked = sorted(
            (-count, word)
            for word, count in counter.items()
            if count >= min_count and word not in namespace
        )
        if size is not None:
            ranked = ranked[: size - len(namespace)]
        namespace.extend(word for _, word in ranked)
    return vocabulary


class _Reservoir:
    """A uniform sample of a stream of texts: the `capacity` texts with the lowest random keys."""

    def __init__(self, capacity: int) -> None:
        self.seen_count = 0
        self._capacity = capacity
        self._buffered_count = 0
        self._texts: list[pa.Array] = []
        self._keys: list[np.ndarray] = []
        # Once the reservoir is full, a text with a higher key cannot enter it.
        self._max_key = np.uint64(2**64 - 1)
        self._generator_by_field: dict[str, np.random.PCG64] = {}

    def add(self, field: str, texts: pa.Array) -> None:
        # One generator for each field, so that the sample does not depend on the table sizes.
        new_generator = np.random.PCG64(len(self._generator_by_field))
        generator = self._generator_by_field.setdefault(field, new_generator)
        keys = generator.random_raw(len(texts))
        is_text = ~is_blank(texts).to_numpy(zero_copy_only=False)
        self.seen_count += int(is_text.sum())
        is_kept = (keys <= self._max_key) & is_text
        truncated = pc.utf8_slice_codeunits(texts.filter(is_kept), 0, _MAX_TEXT_CHARACTERS)
        self._texts.append(truncated.cast(pa.large_string()))
        self._keys.append(keys[is_kept])
        self._buffered_count += len(truncated)
        # The slack amortizes the cost of sorting.
        if self._buffered_count > 1.5 * self._capacity:
            self.select_texts()

    def select_texts(self) -> pa.Array:
        """Discard all but the sampled texts, and return those in key order."""
        keys = np.concatenate(self._keys)
        order = np.argsort(keys)[: self._capacity]
        self._texts = [pa.concat_arrays(self._texts).take(order)]
        self._keys = [keys[order]]
        self._buffered_count = len(order)
        if self._buffered_count == self._capacity:
            self._max_key = keys[order[-1]]
        return self._texts[0]


def learn_subwords(
    corpus: Iterable[pa.Table],
    folder: Location,
    *,
    kind: Literal["bpe", "unigram"] = "bpe",
    size: int = 32_000,
    separate: bool = False,
    reserved: Sequence[str] = (),
    sample: int = 1_000_000,
    coverage: float = 1.0,
    normalize: bool = False,
    byte_fallback: bool | None = None,
    temperature: float = 1.0,
) -> dict[str, int]:
    """Train SentencePiece models, and save them in a directory that can be used as a tokenizer.

    Ids 0 to 3 are padding, unknown, EOS and BOS.

    Args:
        corpus: A `Corpus`.
        folder: The output directory. It gets `tokenizer.model` or, with `separate`, a
            `FIELD.model` for each field.
        kind: The algorithm.
        size: The maximum number of pieces in a model. A small corpus yields fewer.
        separate: Train one model for each field, instead of a joint one.
        reserved: Tokens that get the ids from 4 on, and are never split.
        sample: The number of texts that each model is trained on, drawn from the entire corpus.
        coverage: The fraction of characters that get a piece.
        normalize: Apply NFKC and collapse spaces. Decoding then does not restore the exact text.
        byte_fallback: Encode other characters as bytes instead of as unknown. By default it is
            enabled if `size` allows 256 more pieces.
        temperature: Sample each of the corpus's files in proportion to its size raised to
            `1 / temperature`.

    Returns:
        The number of pieces of each model, by file name.
    """
    check_choice("kind", kind, ("bpe", "unigram"))
    # The four special tokens, the reserved ones, and at least one learned piece.
    validate_int("size", size, 5 + len(reserved))
    validate_int("sample", sample, 1)
    if not temperature > 0:
        raise OptionError(f"temperature must be above 0, got {temperature!r}.")
    options: dict[str, Any] = {
        "model_type": kind,
        "vocab_size": size,
        "character_coverage": coverage,
    }
    if not normalize:
        options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"user_defined_symbols": list(reserved), "byte_fallback": byte_fallback}

    # Train all models first, so that a failure writes no file.
    models = {}
    for name, texts in _sample_texts(corpus, separate, sample, temperature).items():
        stem = "tokenizer" if name == SHARED_NAMESPACE else name
        models[f"{stem}.model"] = _train_model(texts, options)
    output_directory = Path(folder)
    output_directory.mkdir(parents=True, exist_ok=True)
    piece_counts = {}
    for file_name, model in models.items():
        (output_directory / file_name).write_bytes(model)
        piece_counts[file_name] = len(sentencepiece.SentencePieceProcessor(model_proto=model))
    return piece_counts


def _sample_texts(
    corpus: Iterable[pa.Table], separate: bool, sample_size: int, temperature: float
) -> dict[str, pa.Array]:
    """Return the training texts of each namespace."""
    corpora: Sequence[Iterable[pa.Table]] = [corpus]
    if temperature != 1:
        if isinstance(corpus, Corpus):
            corpora = corpus.split()
        if len(corpora) < 2:
            raise OptionError(
                "temperature weights corpora against each other. Pass several files, and no pipes."
            )
    # By namespace, with one entry for each corpus: its number of texts, and a sample of them.
    text_counts: dict[str, list[int]] = {}
    samples: dict[str, list[pa.Array]] = {}
    for subcorpus in corpora:
        reservoirs: dict[str, _Reservoir] = {}
        for name, field, texts in _iter_texts(subcorpus, separate):
            reservoirs.setdefault(name, _Reservoir(sample_size)).add(field, texts)
        for name, reservoir in reservoirs.items():
            text_counts.setdefault(name, []).append(reservoir.seen_count)
            samples.setdefault(name, []).append(reservoir.select_texts())
            # Later corpora can only lower these quotas, so texts beyond them are discarded now.
            quotas = _compute_quotas(text_counts[name], sample_size, temperature)
            samples[name] = [
                texts.take(np.arange(min(quota, len(texts))))
                for texts, quota in zip(samples[name], quotas, strict=True)
            ]

    training_texts = {}
    for name, counts in text_counts.items():
        quotas = _compute_quotas(counts, min(sample_size, sum(counts)), temperature)
        # A corpus with fewer texts than its quota is repeated.
        arrays = [
            texts.take(np.arange(quota) % (len(texts) or 1))
            for texts, quota in zip(samples[name], quotas, strict=True)
        ]
        training_texts[name] = pa.concat_arrays(arrays)
    return training_texts


def _compute_quotas(counts: Sequence[int], total: int, temperature: float) -> list[int]:
    """Divide `total` in proportion to `counts ** (1 / temperature)`, rounding up."""
    # Dividing by the maximum first avoids overflow at low temperatures.
    weights = (np.array(counts) / (max(counts) or 1)) ** (1 / temperature)
    fractions = weights / (weights.sum() or 1)
    return list(np.ceil(total * fractions).astype(int).tolist())


def _iter_strings(texts: pa.Array) -> Iterator[str]:
    # Python strings are larger than Arrow's, so only one slice is converted at a time.
    for start in range(0, len(texts), _TEXTS_PER_SLICE):
        yield from texts[start : start + _TEXTS_PER_SLICE].to_pylist()


def _train_model(texts: pa.Array, options: dict[str, Any]) -> bytes:
    """Return a serialized model. `options` are keywords of SentencePiece's trainer."""
    if options["byte_fallback"] is None:
        with suppress(OptionError):
            return _train_model(texts, options | {"byte_fallback": True})
        model = _train_model(texts, options | {"byte_fallback": False})
        _log.warning("size is too small for 256 byte pieces, so unseen characters will be unknown.")
        return model
    model_file = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_iter_strings(texts),
            model_writer=model_file,
            # Let a small corpus yield fewer pieces instead of failing.
            hard_vocab_limit=False,
            minloglevel=2,
            pad_id=0,
            unk_id=1,
            eos_id=2,
            bos_id=3,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        # Strip the C++ source location, and the advice that names SentencePiece's own flags.
        reason = str(error).rpartition("] ")[2].partition(" Increase")[0] or "there is no text."
        raise OptionError(
            f"No vocabulary could be learned: {reason}",
            remedy=f"Raise {format_option('size')}, or lower {format_option('coverage')}.",
        ) from None
    return model_file.getvalue()
