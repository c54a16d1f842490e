"""The flags that `plan` and `report` share, and the reader that they describe."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from shardstream.errors import OptionError
lazy from shardstream.inspection.definition import DataDefinition
lazy from shardstream.layouts import resolve_layout
lazy from shardstream.layouts.padding_free import PaddingFreeLayout
lazy from shardstream.plan.options import BatchingConfig
lazy from shardstream.read.reader import DatasetReader
lazy from shardstream.read.resolving import ReaderInputs

# A flag's default is None, so that a `ShardDataset` keeps each option that no flag overrides.
MaxTokens = Annotated[int | None, Option(min=1, help="Maximum tokens per batch, padding included.")]
BatchSize = Annotated[int | None, Option(min=1, help="Maximum rows per batch.")]
WorldSize = Annotated[int | None, Option(min=1, max=2**20, help="Number of ranks. Default: 1.")]
Workers = Annotated[int, Option(min=0, max=1024, help="Loader workers per rank.")]
LayoutName = Annotated[
    str | None,
    Option(
        help="Batch layout: seq2seq, pair, bi_encoder, causal, packed, concatenated, preference, "
        "prompt or fields."
    ),
]
PaddingFree = Annotated[
    bool, Option("--padding-free", help="Join the samples of a batch, in one fixed shape.")
]
MaxLength = Annotated[int | None, Option(min=1, help="Maximum tokens per row.")]
TooLong = Annotated[
    str | None,
    Option(help="Action for samples over --max-length: truncate (the default), drop or split."),
]
WindowBytes = Annotated[int | None, Option(min=1, help="Size of the shuffle window, in bytes.")]
StepMultiple = Annotated[
    int | None,
    Option(min=1, help="Make the step count a multiple of this, to accumulate gradients."),
]
GlobalBatches = Annotated[
    int | None, Option(min=1, help="Micro-batches per optimizer step, summed over ranks.")
]
Balance = Annotated[
    bool | None, Option("--balance", help="Give all ranks batches of similar cost in each step.")
]
Bucket = Annotated[
    bool | None,
    Option(help="Batch samples of similar length. Default: on, except for bi_encoder."),
]
Seed = Annotated[int | None, Option(min=0, help="Seed of the shuffle order. Default: 0.")]


def open_inputs(definition: DataDefinition, layout_name: str | None, **flags: Any) -> ReaderInputs:
    """Return the inputs of `definition`, with each of `flags` that is not None as an option.

    The layout is None if neither `layout_name` nor `definition` has one.
    """
    overrides = {name: value for name, value in flags.items() if value is not None}
    # BatchingConfig validates the values, so errors match those of ShardDataset.
    if definition.reader:
        inputs = definition.reader.inputs
        inputs = replace(inputs, options=replace(inputs.options, **overrides))
    else:
        inputs = ReaderInputs.open(definition.source, None, BatchingConfig(**overrides))
    if layout_name:
        return replace(inputs, layout=resolve_layout(layout_name))
    return inputs


def open_batch_reader(inputs: ReaderInputs, padding_free: bool) -> DatasetReader:
    """Return the reader of `inputs`, whose layout is seq2seq by default."""
    if not inputs.options.yields_batches:
        raise OptionError("Set the size of a batch with --max-tokens or --batch-size.")
    layout = inputs.layout or resolve_layout("seq2seq")
    if padding_free:
        if getattr(layout, "pack", False) or not isinstance(layout, PaddingFreeLayout):
            raise OptionError(
                f"--padding-free does not apply to the layout {layout}. Omit it, or pass another "
                "--layout."
            )
        layout = replace(layout, padding_free=True)
    reader = DatasetReader(replace(inputs, layout=layout))
    reader.check_sources()
    return reader
