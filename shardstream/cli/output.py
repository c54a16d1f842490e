"""Terminal output: escaping, sizes, tables and progress bars."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that a terminal does not interpret them."""
    # The ranges are the C0 and C1 controls, Unicode's line separators and its bidi controls.
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]",
        lambda match: match[0].encode("unicode_escape").decode(),
        text,
    )


def format_size(byte_count: float) -> str:
    """Format `byte_count` in decimal units, such as "1.5 MB"."""
    if byte_count < 1000:
        return f"{byte_count:.0f} bytes"
    size = byte_count / 1000
    for unit in ("kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def print_rows(rows: Sequence[tuple[str, str]]) -> None:
    """Print `rows` of a label and a text as two aligned, escaped columns."""
    width = max(len(escape_control_characters(label)) for label, _ in rows)
    for label, text in rows:
        print(f"{escape_control_characters(label):{width}}  {escape_control_characters(text)}")


@contextmanager
def show_progress(
    title: str, is_enabled: bool = True
) -> Iterator[Callable[[float | None, str], None]]:
    """Show a progress bar labeled `title`, if `is_enabled` and standard error is a terminal.

    Yields a function that sets the completed fraction (None if unknown) and the label.
    """
    if not (is_enabled and sys.stderr.isatty()):
        yield lambda fraction, label: None
        return
    # Rich would otherwise redirect standard output, which holds results, to its own console.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)

        def update_progress(fraction: float | None, label: str) -> None:
            total = None if fraction is None else 1
            bar.update(task, total=total, completed=fraction, description=label)

        yield update_progress
