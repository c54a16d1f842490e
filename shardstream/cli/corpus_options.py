"""The input flags that `write` and `vocab` share, and their conversion to a `Corpus`."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from shardstream.cli.arguments import RepeatedValues
from shardstream.cli.output import show_progress
from shardstream.errors import OptionError
lazy from shardstream.ingest.chat import MESSAGES, PARTS
lazy from shardstream.ingest.corpus import Corpus

type Flags = Mapping[str, Any]  # the values of a command's parameters, by name

Src = Annotated[
    RepeatedValues,
    Option(
        metavar="FILE",
        help="Source text, one sample per line: a path, quoted glob, URL, pipe, - or "
        "ARCHIVE::MEMBER. Several files are concatenated.",
    ),
]
Tgt = Annotated[RepeatedValues, Option(metavar="FILE", help="Target text, aligned with --src.")]
Input = Annotated[
    RepeatedValues,
    Option(
        "--input",
        metavar="FILE",
        help="Records, instead of --src: TSV, CSV, JSON, Parquet, xlsx, TMX, a directory, "
        "a dataset and more.",
    ),
]
Fields = Annotated[
    RepeatedValues,
    Option(
        metavar="NAME=COLUMN",
        help="Map a field to a column: a name, a dotted path or a 1-based index. "
        "With --src, map it to a parallel file.",
    ),
]
Ignore = Annotated[
    RepeatedValues,
    Option(
        metavar="NAME",
        help="Key or column of --input to omit, dotted if nested. Without this, an unused key "
        "that is not plain metadata is an error.",
    ),
]
Format = Annotated[str | None, Option(help="Format of --input. Default: inferred from the file.")]
Delimiter = Annotated[str | None, Option(help="Column delimiter of a TSV or CSV file.")]
Quoted = Annotated[
    bool | None,
    Option("--quoted/--no-quoted", help="Whether TSV or CSV cells use spreadsheet-style quoting."),
]
SkipRows = Annotated[
    int, Option(min=0, help="Lines to skip before the header or first row of a TSV or CSV file.")
]
TextEncoding = Annotated[str | None, Option(help="Encoding of text files. Default: UTF-8.")]
Split = Annotated[
    str | None,
    Option(help="How a word vocabulary splits text: whitespace, character or MODULE:FUNCTION."),
]
Sheet = Annotated[str | None, Option(help="Sheet to read from a spreadsheet that has several.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Skip records that cannot be parsed.")]
MaxBad = Annotated[
    float | None,
    Option(metavar="FRACTION", help="Fail if --skip-bad skips a larger fraction. Default: 0.01."),
]

_TABLE_OPTIONS = ("format", "quoted", "skip_rows", "sheet", "encoding")
_CHAT_ROLES = ("system", "user", "assistant")
_DIALECT_OPTIONS = ("format", "delimiter", "quoted", "skip_rows", "sheet")
_INPUT_ONLY_OPTIONS = (*_DIALECT_OPTIONS, "ignore", "chat", *_CHAT_ROLES)
_VARIADIC_FLAGS = ("--src", "--tgt", "--input", "--exclude")


class CorpusCommand(TyperCommand):
    """A command that accepts several files after one flag, as a shell glob expands to."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rewrite `--src a b` as `--src a --src=b`, then parse `args` as usual."""
        rewritten_args = list(args)
        for index, flag in self._find_extra_values(args).items():
            rewritten_args[index] = f"{flag}={args[index]}"
        return super().parse_args(ctx, rewritten_args)

    def _find_extra_values(self, args: Sequence[str]) -> dict[int, str]:
        """Map the index of each extra value of a variadic flag in `args` to that flag."""
        flags_with_value = {
            name
            for parameter in self.params
            for name in parameter.opts
            if name.startswith("-") and not getattr(parameter, "is_flag", False)
        }
        extra_values: dict[int, str] = {}
        has_positional = False
        last_flag = ""
        expects_value = False
        for index, argument in enumerate(args):
            if expects_value:
                expects_value = False
            elif argument == "--":
                # All later arguments are positional.
                has_positional |= index + 1 < len(args)
                break
            elif argument.startswith("-") and argument != "-":
                last_flag = argument.partition("=")[0]
                # `--flag=value` is not in the set, and consumes no further argument.
                expects_value = argument in flags_with_value
            elif last_flag in _VARIADIC_FLAGS:
                extra_values[index] = last_flag
            else:
                has_positional = True
        if extra_values and not has_positional:
            # In `write --src a b out`, the last value is the output directory.
            del extra_values[max(extra_values)]
        return extra_values


def format_flag(parameter_name: str) -> str:
    """Return the flag that Typer derives from `parameter_name`."""
    return f"--{parameter_name.replace('_', '-')}"


def parse_assignments(
    items: RepeatedValues, flag: str = "--field", metavar: str = "COLUMN"
) -> dict[str, str]:
    """Parse `NAME=VALUE` items. `flag` and `metavar` describe them in the error message."""
    values: dict[str, str] = {}
    for item in items or ():
        name, separator, value = item.partition("=")
        if not (name and separator) or name in values:
            raise OptionError(f"{flag} takes NAME={metavar}, once for each name, got {item!r}.")
        values[name] = value
    return values


def open_corpus(flags: Flags, labels: Sequence[str] | None = None) -> Corpus:
    """Open the corpus that `flags` specify. `labels` lists the class names in id order."""
    if flags["max_bad"] is not None and not (flags["skip_bad"] and flags["max_bad"]):
        raise OptionError("--max-bad takes a fraction above 0, and requires --skip-bad.")
    # `vocab` lacks the flags that are read with `get`.
    options: dict[str, Any] = {
        "label": flags.get("label"),
        "labels": labels,
        "padding": _parse_padding(flags.get("padding")),
        "types": parse_assignments(flags.get("types"), "--type", "TYPE"),
        "ids": bool(flags.get("ids")),
        "skip_bad": flags["max_bad"] or flags["skip_bad"],
        "line_numbers": bool(flags.get("keep_line_numbers")),
    }
    if bool(flags["src"]) == bool(flags["inputs"]) or (flags["tgt"] and not flags["src"]):
        raise OptionError("Specify the corpus either with --src and --tgt, or with --input.")
    if flags["src"]:
        return _open_parallel_files(flags, options)
    return _open_records(flags, options)


def _parse_padding(padding: str | None) -> int | str | None:
    if padding is None or padding == "keep":
        return padding
    if not padding.isdecimal():
        raise OptionError(f"--padding takes an id or 'keep', got {padding!r}.")
    return int(padding)


def _open_parallel_files(flags: Flags, options: Mapping[str, Any]) -> Corpus:
    for name in _INPUT_ONLY_OPTIONS:
        # False is an explicit value, as in --no-quoted.
        if flags.get(name) or flags.get(name) is False:
            raise OptionError(f"{format_flag(name)} requires --input, and not --src.")
    # A field may repeat, with one file for each --src.
    files_by_field: dict[str, list[str]] = {}
    for item in flags["field"] or ():
        [(name, file)] = parse_assignments([item], metavar="FILE").items()
        files_by_field.setdefault(name, []).append(file)
    return Corpus.parallel(
        flags["src"],
        flags["tgt"] or None,
        fields=files_by_field,
        encoding=flags["encoding"] or "utf-8",
        **options,
    )


def _open_records(flags: Flags, options: Mapping[str, Any]) -> Corpus:
    record_options = {name: flags[name] for name in _TABLE_OPTIONS}
    for role in _CHAT_ROLES:
        record_options[role] = unescape_whitespace(flags.get(role))
    # A literal tab is hard to type in a shell, so its escape and its name are accepted.
    delimiter = re.sub(r"^(\\t|tab)$", "\t", flags["delimiter"] or "")
    return Corpus.records(
        flags["inputs"],
        parse_assignments(flags["field"]),
        chat=_parse_chat_columns(flags.get("chat") or ()),
        ignore=flags["ignore"] or (),
        delimiter=delimiter or None,
        **options,
        **record_options,
    )


def _parse_chat_columns(items: Sequence[str]) -> str | dict[str, str] | None:
    """Convert the `[PART=]COLUMN` values of --chat to the `chat` option of `Corpus.records`."""
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    assignments = []
    for item in items:
        if "=" in item:
            assignments.append(item)
        elif item in PARTS:
            # A column that is named after a part, such as "chosen", holds that part.
            assignments.append(f"{item}={item}")
        else:
            assignments.append(f"{MESSAGES}={item}")
    return parse_assignments(assignments, "--chat, for several columns,") or None


def unescape_whitespace(text: str | None) -> str | None:
    """Expand the escapes for newline and tab in `text`, which are hard to type in a shell."""
    if text is None:
        return None
    return text.replace("\\n", "\n").replace("\\t", "\t")


def resolve_split(split: str | None) -> Any:
    """Return the function that `split` names as `MODULE:FUNCTION`, or else `split` itself."""
    if split and ":" in split:
        return import_function(split, "--split")
    return split


def import_function(path: str, flag: str) -> Any:
    """Import the object at `path`, a `MODULE:FUNCTION`. `flag` is for the error message."""
    module_name, _, qualified_name = path.partition(":")
    # Unlike `python -m`, a console script does not search the current directory.
    sys.path.append("")
    try:
        target = importlib.import_module(module_name)
        for attribute in qualified_name.split("."):
            target = getattr(target, attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(f"{flag} {path} names no MODULE:FUNCTION: {error}.") from error
    return target


@contextmanager
def show_corpus_progress(corpus: Corpus) -> Iterator[None]:
    """Show a progress bar while `corpus` is read inside the context."""
    with show_progress("Reading") as update_progress:

        def report_progress(record_count: int) -> None:
            update_progress(corpus.get_progress(), f"{record_count:,} records")

        corpus.on_progress = report_progress
        yield
