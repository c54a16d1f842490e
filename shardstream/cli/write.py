"""`shardstream write`."""

from typing import Annotated

from typer import Argument, Context, Option

from shardstream.cli import corpus_options as corpus_
from shardstream.cli.arguments import AsJson, RepeatedValues
from shardstream.cli.summary import print_summary
from shardstream.cli.workers import open_worker_pool
from shardstream.cli.write_options import build_writer_options, read_classes
lazy from shardstream.write.writer import Writer

_ID_METAVAR = "[FIELD=]ID"


def write(
    context: Context,
    out: Annotated[str, Argument(help="Output directory or URL of the dataset.")],
    src: corpus_.Src = None,
    tgt: corpus_.Tgt = None,
    inputs: corpus_.Input = None,
    field: corpus_.Fields = None,
    ignore: corpus_.Ignore = None,
    label: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Column of class labels or scores. With --src, a parallel file."
        ),
    ] = None,
    labels: Annotated[
        str | None, Option(help="Class names in id order: a,b,c, or a file, vocabulary or dataset.")
    ] = None,
    chat: Annotated[
        RepeatedValues,
        Option(
            metavar="[PART=]COLUMN",
            help="Column of conversations, or of a part such as prompt, chosen or tools.",
        ),
    ] = None,
    system: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="System message of each chat. {name} is replaced by that column."
        ),
    ] = None,
    user: Annotated[
        str | None,
        Option(metavar="TEXT", help="User message of each chat, with {name} placeholders."),
    ] = None,
    assistant: Annotated[
        str | None,
        Option(metavar="TEXT", help="Assistant message of each chat, with {name} placeholders."),
    ] = None,
    chat_template: Annotated[
        str | None,
        Option(metavar="FILE", help="Jinja chat template that overrides the tokenizer's."),
    ] = None,
    template_option: Annotated[
        RepeatedValues,
        Option(
            metavar="NAME=VALUE",
            help="Variable for the chat template, such as enable_thinking=false.",
        ),
    ] = None,
    learn: Annotated[
        str | None,
        Option(
            metavar="assistant|last|all",
            help="Turns that contribute to the loss. Default: assistant.",
        ),
    ] = None,
    split_turns: Annotated[
        bool,
        Option("--split-turns", help="Store one sample for each assistant turn of a chat."),
    ] = False,
    separator: Annotated[
        str | None,
        Option(help="Tokenize src, this separator and tgt as one text. \\n is a newline."),
    ] = None,
    format: corpus_.Format = None,
    delimiter: corpus_.Delimiter = None,
    quoted: corpus_.Quoted = None,
    skip_rows: corpus_.SkipRows = 0,
    sheet: corpus_.Sheet = None,
    encoding: corpus_.TextEncoding = None,
    skip_bad: corpus_.SkipBad = False,
    max_bad: corpus_.MaxBad = None,
    ids: Annotated[bool, Option("--ids", help="Parse the text as integer token ids.")] = False,
    types: Annotated[
        RepeatedValues,
        Option(
            "--type",
            metavar="FIELD=TYPE",
            help="Type of a field that holds no tokens: int, float or string.",
        ),
    ] = None,
    padding: Annotated[
        str | None,
        Option(
            metavar="ID|keep", help="Padding id to strip from the end of tokenized input, or keep."
        ),
    ] = None,
    tokenizer: Annotated[
        RepeatedValues,
        Option(metavar="[FIELD=]NAME", help="Tokenizer file, directory or Hugging Face Hub name."),
    ] = None,
    dictionary: Annotated[
        RepeatedValues,
        Option(
            metavar="[FIELD=]FILE", help="Vocabulary file of a toolkit, which maps pieces to ids."
        ),
    ] = None,
    src_lang: Annotated[
        str | None, Option(help="Source language code, for NLLB and mBART.")
    ] = None,
    tgt_lang: Annotated[
        str | None, Option(help="Target language code, for NLLB, mBART and Marian.")
    ] = None,
    prefix: Annotated[
        RepeatedValues,
        Option(
            metavar="[FIELD=]TEXT", help="Text to prepend to each source, such as a task prefix."
        ),
    ] = None,
    pad_id: Annotated[
        RepeatedValues,
        Option(metavar=_ID_METAVAR, help="Padding token id. Default: the tokenizer's, or else 0."),
    ] = None,
    bos_id: Annotated[
        RepeatedValues, Option(metavar=_ID_METAVAR, help="Beginning-of-sequence token id.")
    ] = None,
    eos_id: Annotated[
        RepeatedValues,
        Option(metavar=_ID_METAVAR, help="End-of-sequence token id, which truncation preserves."),
    ] = None,
    unk_id: Annotated[RepeatedValues, Option(metavar=_ID_METAVAR, help="Unknown token id.")] = None,
    add_token: Annotated[
        RepeatedValues, Option(metavar="TOKEN", help="Token to add to the tokenizer.")
    ] = None,
    add_special_token: Annotated[
        RepeatedValues, Option(metavar="TOKEN", help="Special token to add to the tokenizer.")
    ] = None,
    control_tokens: Annotated[
        bool,
        Option(
            "--control-tokens",
            help="Encode a literal </s> or [SEP] in the text as that special token.",
        ),
    ] = False,
    lowercase: Annotated[
        bool | None,
        Option(
            "--lowercase/--no-lowercase",
            help="Whether a BERT vocab.txt or a word vocabulary lowercases text.",
        ),
    ] = None,
    split: corpus_.Split = None,
    min_length: Annotated[
        int | None, Option(help="Drop pairs with a side of fewer tokens than this.")
    ] = None,
    max_length: Annotated[
        int | None,
        Option(help="Drop pairs with a side of more tokens than this, special tokens included."),
    ] = None,
    max_ratio: Annotated[
        float | None, Option(help="Drop pairs whose token-length ratio exceeds this value.")
    ] = None,
    dedup: Annotated[bool, Option("--dedup", help="Drop exact duplicates.")] = False,
    dedup_on: Annotated[
        str | None,
        Option(
            metavar="FIELDS",
            help="Drop samples that are duplicates in these comma-separated fields.",
        ),
    ] = None,
    dedup_near: Annotated[
        float | None,
        Option(
            metavar="THRESHOLD",
            help="Drop samples whose text is this similar to an earlier one, such as 0.8.",
        ),
    ] = None,
    drop_copies: Annotated[
        bool, Option("--drop-copies", help="Drop pairs whose source equals the target.")
    ] = False,
    exclude: Annotated[
        RepeatedValues,
        Option(
            metavar="FILE", help="Drop samples whose text overlaps this file, such as a test set."
        ),
    ] = None,
    exclude_ngram: Annotated[
        int, Option(metavar="N", help="Consecutive words that --exclude counts as an overlap.")
    ] = 13,
    where: Annotated[
        RepeatedValues,
        Option(
            metavar="CONDITION",
            help="Keep only records that satisfy this condition, such as 'score > 0.7'.",
        ),
    ] = None,
    keep: Annotated[
        str | None,
        Option(
            metavar="MODULE:FUNCTION",
            help="Keep only samples for which this function returns true.",
        ),
    ] = None,
    rejected: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="List each dropped record in this JSON Lines file, with its line and the reason.",
        ),
    ] = None,
    max_unknown: Annotated[
        float,
        Option(
            metavar="FRACTION", help="Fail if a larger fraction of a field's tokens is unknown."
        ),
    ] = 0.5,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Store the samples in a random order.")
    ] = False,
    seed: Annotated[int | None, Option(min=0, help="Seed of --shuffle. Default: 0.")] = None,
    keep_line_numbers: Annotated[
        bool, Option("--keep-line-numbers", help="Store each sample's input file and line number.")
    ] = False,
    keep_empty: Annotated[
        bool, Option("--keep-empty", help="Keep samples that have an empty side.")
    ] = False,
    keep_text: Annotated[
        RepeatedValues,
        Option(
            metavar="FIELD",
            help="Also store this field's raw text, as FIELD_text. For chats: messages.",
        ),
    ] = None,
    processes: Annotated[
        int | None, Option(help="Number of worker processes. Default: one per core.")
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Address of a Dask scheduler to run the tasks on."),
    ] = None,
    append: Annotated[bool, Option("--append", help="Append to an existing dataset.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing dataset.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a corpus to compressed shards.

    Example: shardstream write corpus/ --src train.de --tgt train.en --tokenizer google-t5/t5-small
    """
    # The parameters above declare the flags. The option builders read their values by name.
    flags = context.params
    corpus = corpus_.open_corpus(flags, read_classes(labels))
    writer_options = build_writer_options(flags, corpus)
    with (
        open_worker_pool(scheduler, processes) as worker_options,
        corpus_.show_corpus_progress(corpus),
        Writer(out, **writer_options, **worker_options) as writer,
    ):
        writer.write_all(corpus)
    # Leaving the context commits the dataset, which sets the manifest.
    assert writer.manifest
    print_summary(writer.manifest, as_json)
