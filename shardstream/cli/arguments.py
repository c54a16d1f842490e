"""The arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

# These are assignments because Typer does not resolve `type` aliases.
RepeatedValues = list[str] | None
Dataset = Annotated[str, Argument(help="Directory or URL of the dataset.")]
Source = Annotated[
    str,
    Argument(help="Directory or URL of a dataset, or a quoted glob of datasets or shard files."),
]
Definition = Annotated[
    str,
    Argument(
        help="Directory or URL of a dataset, a quoted glob of datasets or shard files, or "
        "MODULE:NAME of a ShardDataset, a Source or a Mix."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
