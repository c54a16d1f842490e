"""Reading the test sets of `Filters.exclude`, and comparing texts without case and spacing."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.encode.chat_texts import CHAT_FIELDS, iter_message_texts
from shardstream.errors import InputError, OptionError
from shardstream.format.schema import TEXT_SUFFIX, find_sides
from shardstream.ingest.arrow_types import is_text_list
from shardstream.ingest.chat import SYSTEM
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.discovery import find_datasets
from shardstream.ingest.files import find_input_files
from shardstream.ingest.formats.registry import is_record_file
from shardstream.ingest.strings import strings_to_column
from shardstream.ragged import Array
from shardstream.storage.messages import redact_secrets
from shardstream.storage.opening import Storage

# These describe the input's format, so they apply only to a test set with the same suffix.
_DIALECT_OPTIONS = {"format", "delimiter", "quoted", "skip_rows", "sheet"}


def read_excluded_texts(exclude: Any, corpus: Corpus | None = None) -> pa.Array | None:
    """Return the texts of files of lines or of records, or of corpora, in NFC and NFD too.

    `corpus` is the input of the write, whose reading options also apply to the files.
    """
    if not isinstance(exclude, list | tuple):
        exclude = [exclude] if exclude else []
    if not exclude:
        return None
    texts: set[str] = set()
    for source in exclude:
        if isinstance(source, Corpus):
            arrays = list(_iter_corpus_texts(source))
        elif isinstance(source, str | os.PathLike):
            arrays = _read_test_set(os.fspath(source), corpus)
        else:
            raise OptionError(f"exclude takes files or a Corpus, not {source!r:.80}.")
        for array in arrays:
            texts.update(array.to_pylist())
    # Adding both forms to the small test set saves normalizing every sample.
    texts |= {unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")}
    return pa.array(sorted(texts), pa.string())


def _read_test_set(spec: str, corpus: Corpus | None) -> list[pa.Array]:
    """Return the texts of the files `spec`, read with the options of `corpus` and with none.

    A test set may come from the same origin as the input, or from another. Both results are used,
    because a file can often be read both ways: as Latin-1 and as UTF-8, for example.
    """
    options = dict(corpus.text_options) if corpus else {}
    storage_options = {name: options.pop(name, None) for name in ("storage_options", "retries")}
    storage = Storage(*storage_options.values())
    is_records = True
    has_input_format = False
    is_pipe = False
    if not (os.path.isdir(spec) or find_datasets(spec, storage)):
        file = find_input_files(spec, storage)[0]
        is_records = is_record_file(file)
        is_pipe = file.is_pipe
        input_files = corpus.input_files if corpus else []
        has_input_format = any(file.suffix == other.suffix for other in input_files)
    if not has_input_format:
        options = {name: options[name] for name in options.keys() - _DIALECT_OPTIONS}
    options = {name: value for name, value in options.items() if value or value is False}

    read_records = partial(_read_records, spec, storage_options)
    read_lines = partial(_read_lines, spec, storage_options, options.get("delimiter"))
    readers = []
    if options and (is_records or (has_input_format and options.keys() != {"encoding"})):
        readers.append(partial(read_records, options))
        if "encoding" in options and len(options) > 1:
            readers.append(partial(read_records, options | {"encoding": None}))
    if "encoding" in options and not is_records:
        readers.append(partial(read_lines, options["encoding"]))
    if is_records:
        readers.append(partial(read_records, {}))
    else:
        readers.append(partial(read_lines, "utf-8"))
    if is_pipe:
        # It can be read only once.
        readers = readers[-1:]

    arrays = []
    errors = []
    for read in readers:
        try:
            arrays += read()
        except (InputError, OptionError) as error:
            errors.append(error)
    if len(errors) < len(readers):
        return arrays
    if not errors[0].names_option:
        raise errors[0]
    # The original remedy names options that would also change how the input is read.
    raise errors[0].with_remedy(
        "A test set is read with the input's options, or with none: give it the input's format, "
        "save its texts as lines of UTF-8, or pass a Corpus in Python."
    ) from None


def _read_records(
    spec: str, storage_options: Mapping[str, Any], options: Mapping[str, Any]
) -> list[pa.Array]:
    corpus = Corpus.records(spec, **storage_options, **options)
    corpus.ignore_unused_keys()
    return list(_iter_corpus_texts(corpus))


def _read_lines(
    spec: str, storage_options: Mapping[str, Any], delimiter: str | None, encoding: str
) -> list[pa.Array]:
    line_arrays = _iter_corpus_texts(Corpus.parallel(spec, encoding=encoding, **storage_options))
    return [texts for lines in line_arrays for texts in _iter_cell_texts(lines, spec, delimiter)]


def _iter_corpus_texts(corpus: Corpus) -> Iterator[pa.Array]:
    """Yield the text of each side or message. Decoded ids would not do: they lose characters."""
    for table in corpus:
        if corpus.has_chats:
            yield _get_message_texts(table)
            continue
        for name in find_sides(table.column_names):
            text_name = name + TEXT_SUFFIX
            if text_name not in table.column_names:
                text_name = name
            values = table[text_name].combine_chunks()
            if is_text_list(values):
                values = values.flatten()
            if pa.types.is_nested(values.type):
                raise InputError(
                    f"The test set's {name} is not text, so nothing can be excluded by it. Name "
                    "the files with its text, or a dataset that keeps it."
                )
            # A number, such as an answer, identifies no sample.
            if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
                yield values


def _get_message_texts(table: pa.Table) -> pa.Array:
    texts = []
    for name in set(table.column_names).intersection(CHAT_FIELDS):
        for conversation in table[name].to_pylist():
            # A system message is usually shared with the training data.
            texts += [text for role, text in iter_message_texts(conversation) if role != SYSTEM]
    return pa.array(texts, pa.string())


def _iter_cell_texts(lines: pa.Array, spec: str, delimiter: str | None) -> Iterator[pa.Array]:
    """Yield `lines`, their cells and their unquoted cells: a line is a sentence or a row."""
    if pc.match_substring_regex(lines, r'^\{".*":.*\}$').true_count == len(lines):
        raise InputError(
            f"The test set {redact_secrets(spec)} holds JSON. Give it a name that ends in .jsonl."
        )
    # Cells are separated by a tab, or by ||| as in fast_align's input.
    cells = pc.split_pattern_regex(lines, r"\t| \|\|\| ").flatten()
    if delimiter:
        yield cells
        cells = pc.split_pattern(cells, delimiter).flatten()
    quoted = cells.filter(pc.match_substring_regex(cells, '^".*"$'))
    yield from (lines, cells)
    if len(cells) > len(lines):
        yield pc.replace_substring(pc.utf8_slice_codeunits(quoted, 1, -1), '""', '"')


def normalize_texts(texts: pa.Array) -> pa.Array:
    """Return `texts` in lower case and without white space."""
    lower = pc.utf8_lower(texts.cast(pa.large_string()))
    # Upper case has no ß and no final sigma, so lowering it does not restore them.
    for letter, replacement in (("ß", "ss"), ("ς", "σ")):  # noqa: RUF001
        # Searching the bytes is much cheaper than a replacement that finds nothing.
        if letter.encode() in (lower.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
            lower = pc.replace_substring(lower, letter, replacement)
    return pc.binary_join(pc.utf8_split_whitespace(lower), pa.scalar("", pa.large_string()))


def _compute_byte_weight(byte: int, salt: int) -> int:
    """Return a weight such that `normalize_texts` never changes the sum over a text's bytes."""
    letter = chr(byte).lower()
    if 32 < byte < 127 and letter not in "iks":  # some non-ASCII letters become those three
        return hashlib.sha256(f"{salt}{letter}".encode()).digest()[0]
    # The UTF-8 lead bytes of Cyrillic, Arabic, Indic and East Asian scripts.
    if 0xD0 <= byte <= 0xE0 or 0xE4 <= byte <= 0xE9 or 0xEB <= byte <= 0xED:
        return 1 + 99 * salt
    return 0


# Two tables for `bytes.translate`: one for each half of a signature.
_WEIGHT_TABLES = [bytes(_compute_byte_weight(byte, salt) for byte in range(256)) for salt in (0, 1)]


def _compute_signatures(texts: pa.Array) -> Array:
    """Return a hash that is equal for texts with the same normal form.

    It rules out most matches at a fraction of the cost of `normalize_texts`.
    """
    column = strings_to_column(texts)
    # The extra byte, of weight 0, makes the start of an empty last text a valid index.
    data = column.values.tobytes() + b" "
    starts = column.bounds[:-1]
    high, low = (
        np.add.reduceat(np.frombuffer(data.translate(table), np.uint8), starts, dtype=np.uint32)
        for table in _WEIGHT_TABLES
    )
    signatures: Array = high.astype(np.int64) << 31 | low
    signatures[np.diff(column.bounds) == 0] = 0  # `reduceat` does not sum an empty range to 0
    return signatures


def are_equal(first: pa.Array, second: pa.Array) -> Array:
    """Return where `first` and `second` have the same text, ignoring case and spacing."""
    matches = _compute_signatures(first) == _compute_signatures(second)
    rows = np.flatnonzero(matches)
    matches[rows] = pc.equal(normalize_texts(first.take(rows)), normalize_texts(second.take(rows)))
    return np.asarray(matches)


class TextSet:
    """A set of non-blank texts, which ignores case and spacing."""

    def __init__(self, texts: pa.Array) -> None:
        distinct_texts = normalize_texts(texts).unique()
        self.texts = distinct_texts.filter(pc.not_equal(distinct_texts, ""))
        self._signatures = np.unique(_compute_signatures(self.texts))

    def contains(self, texts: pa.Array) -> Array:
        """Return which of `texts` are in the set."""
        matches = np.isin(_compute_signatures(texts), self._signatures)
        rows = np.flatnonzero(matches)
        matches[rows] = pc.is_in(normalize_texts(texts.take(rows)), self.texts)
        return matches
