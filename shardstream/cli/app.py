"""The `shardstream` command."""

import gc
import io
import signal
import sys
from typing import Annotated, NoReturn

import typer

from shardstream.cli.corpus_options import CorpusCommand
from shardstream.cli.export import export
from shardstream.cli.fields import add_fields, drop_fields
from shardstream.cli.head import head
from shardstream.cli.info import info
from shardstream.cli.output import escape_control_characters
from shardstream.cli.plan import plan
from shardstream.cli.report import report
from shardstream.cli.verify import verify
from shardstream.cli.vocab import vocab
from shardstream.cli.write import write
from shardstream.errors import ShardstreamError, render_flags
from shardstream.version import __version__

app = typer.Typer(
    help="Write a corpus to compressed shards, and inspect or export the dataset.\n\n"
    "Example: shardstream write corpus/ --src train.de --tgt train.en --tokenizer NAME",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Typer derives a command's name from its function, its flags from the parameters, and its help
# from the docstring. `--help` lists the commands in the order of registration.
for command in (write, vocab):
    app.command(cls=CorpusCommand)(command)
for inspection_command in (info, head, plan, report, verify, export):
    app.command()(inspection_command)
for field_command in (add_fields, drop_fields):
    app.command()(field_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"shardstream {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`. An expected error is printed, and exits with status 1."""
    # The locale's encoding may not cover the corpus's script.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # SystemExit unwinds the stack, so writers delete their temporary files. The default
    # handler of SIGTERM would skip that.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # Imports and a tokenizer's JSON create many objects and no garbage. With the default threshold,
    # collections take a tenth of a short write.
    gc.set_threshold(200_000)
    try:
        app(prog_name="shardstream")
    except ShardstreamError as error:
        _exit_with_error(render_flags(error.message), error)
    except OSError as error:
        # For example, the temporary directory is full.
        _exit_with_error(str(error), error)


def _exit_with_error(message: str, error: Exception) -> NoReturn:
    lines = [*message.split("\n"), *getattr(error, "__notes__", ())]
    print("Error:", "\n".join(map(escape_control_characters, lines)), file=sys.stderr)
    sys.exit(1)
