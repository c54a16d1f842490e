"""`shardstream vocab`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from shardstream.cli import corpus_options as corpus_
from shardstream.cli.arguments import AsJson, RepeatedValues
from shardstream.cli.output import escape_control_characters
from shardstream.errors import OptionError, StorageError, check_choice
lazy from shardstream.ingest.corpus import Corpus
lazy from shardstream.text.learning import learn_subwords, learn_words
lazy from shardstream.text.vocabulary import VOCABULARY_FILE

_WORD_OPTIONS = ("min_count", "lowercase", "split")
_SUBWORD_OPTIONS = ("sample", "coverage", "normalize", "byte_fallback", "temperature")
_SUBWORD_FILES = ("tokenizer.model", "src.model", "tgt.model")
_MAX_LISTED_RECORDS = 10


def vocab(
    context: Context,
    out: Annotated[Path, Argument(help="Output directory, to pass to `write --tokenizer`.")],
    src: corpus_.Src = None,
    tgt: corpus_.Tgt = None,
    inputs: corpus_.Input = None,
    field: corpus_.Fields = None,
    ignore: corpus_.Ignore = None,
    format: corpus_.Format = None,
    delimiter: corpus_.Delimiter = None,
    quoted: corpus_.Quoted = None,
    skip_rows: corpus_.SkipRows = 0,
    sheet: corpus_.Sheet = None,
    encoding: corpus_.TextEncoding = None,
    skip_bad: corpus_.SkipBad = False,
    max_bad: corpus_.MaxBad = None,
    kind: Annotated[str, Option(help="Vocabulary type: bpe, unigram or words.")] = "bpe",
    size: Annotated[
        int | None, Option(help="Maximum number of tokens. Default for subwords: 32,000.")
    ] = None,
    separate: Annotated[bool, Option("--separate", help="Learn one vocabulary per field.")] = False,
    reserve: Annotated[
        RepeatedValues, Option(metavar="TOKEN", help="Token to include, whatever its frequency.")
    ] = None,
    sample: Annotated[
        int | None, Option(help="Subwords: number of texts to sample. Default: 1,000,000.")
    ] = None,
    coverage: Annotated[
        float | None, Option(help="Subwords: fraction of characters that get a token. Default: 1.")
    ] = None,
    normalize: Annotated[
        bool | None, Option("--normalize", help="Subwords: apply NFKC normalization.")
    ] = None,
    byte_fallback: Annotated[
        bool | None,
        Option(
            "--byte-fallback/--no-byte-fallback",
            help="Subwords: encode unseen characters as bytes.",
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        Option(help="Subwords: sampling temperature. Above 1, small corpora are upsampled."),
    ] = None,
    min_count: Annotated[
        int | None, Option(help="Words: drop words with fewer occurrences.")
    ] = None,
    lowercase: Annotated[
        bool | None, Option("--lowercase", help="Words: convert text to lowercase.")
    ] = None,
    split: corpus_.Split = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing vocabulary.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Learn a vocabulary of subwords or words.

    Example: shardstream vocab bpe/ --src train.de --tgt train.en --size 32000
    """
    check_choice("--kind", kind, ("bpe", "unigram", "words"))
    flags = {**context.params, "split": corpus_.resolve_split(split)}
    options = _build_learning_options(flags)
    # Checking first avoids a failure after the corpus has been read.
    existing_files = [*out.glob("*.model"), *out.glob(VOCABULARY_FILE)]
    if existing_files and not overwrite:
        raise OptionError(
            f"{existing_files[0]} exists, and datasets may depend on it. "
            "To replace it, pass --overwrite."
        )
    corpus = corpus_.open_corpus(flags)
    try:
        token_counts = _learn_vocabulary(corpus, out, kind, options)
    except OSError as error:
        raise StorageError(f"Cannot write to {out}: {error.strerror}.") from error
    _report_bad_records(corpus)
    if as_json:
        print(json.dumps(token_counts))
        return
    for name, token_count in token_counts.items():
        print(escape_control_characters(f"{name}  {token_count:,} tokens"))


def _build_learning_options(flags: corpus_.Flags) -> dict[str, Any]:
    """Return the keywords for `learn_words` or `learn_subwords`, whichever --kind selects."""
    options = {"separate": flags["separate"], "reserved": flags["reserve"] or ()}
    # Omitted flags are not passed on, so that the defaults are those of the Python functions.
    for name in ("size", *_WORD_OPTIONS, *_SUBWORD_OPTIONS):
        if flags[name] is not None:
            options[name] = flags[name]
    kind = flags["kind"]
    inapplicable_names = _SUBWORD_OPTIONS if kind == "words" else _WORD_OPTIONS
    for name in inapplicable_names:
        if name in options:
            raise OptionError(f"{corpus_.format_flag(name)} does not apply to --kind {kind}.")
    return options


def _learn_vocabulary(
    corpus: Corpus, output_directory: Path, kind: Any, options: dict[str, Any]
) -> dict[str, int]:
    """Learn and save the vocabularies, and return their sizes by namespace or file name."""
    with corpus_.show_corpus_progress(corpus):
        if kind == "words":
            vocabulary = learn_words(corpus, **options)
            vocabulary.save(output_directory / VOCABULARY_FILE)
            token_counts = {name: len(tokens) for name, tokens in vocabulary.items()}
            written_files = {VOCABULARY_FILE}
        else:
            token_counts = learn_subwords(corpus, output_directory, kind=kind, **options)
            written_files = set(token_counts)
    # --tokenizer could load the files of an earlier run instead of the new ones.
    for name in {VOCABULARY_FILE, *_SUBWORD_FILES} - written_files:
        (output_directory / name).unlink(missing_ok=True)
    return token_counts


def _report_bad_records(corpus: Corpus) -> None:
    # Standard output is reserved for the result, which may be JSON.
    stats = corpus.read_stats
    if not stats.bad_locations:
        return
    locations = "; ".join(stats.bad_locations[:_MAX_LISTED_RECORDS])
    message = f"Left out {stats.counts['bad']:,} bad record(s): {locations}"
    print(escape_control_characters(message), file=sys.stderr)
