"""The ways in which a layout can shape its batches, each with its shape count and padding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardstream.batch.layout import Layout
from shardstream.errors import OptionError
from shardstream.inspection.forecast import Measurements, measure_windows
from shardstream.layouts.causal import Causal
from shardstream.layouts.padding_free import PaddingFreeLayout
from shardstream.plan.options import BatchingConfig
from shardstream.read.reader import DatasetReader

# The widths that are proposed for `shapes` double from this one.
_MIN_SHAPE_WIDTH = 32
_WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class ShapeChoice:
    """The field names are the keys of each of the `choices` of `shardstream plan --json`."""

    name: str  # the keywords that select it, or "padded"
    shapes: int
    padding: float


def compare_shape_choices(reader: DatasetReader, measurements: Measurements) -> list[ShapeChoice]:
    """Measure each choice that the layout, the options and the data of `reader` allow.

    `measurements` are those of `reader` itself.
    """
    choices = []
    for name, layout, options in _iterate_variants(reader):
        result = measurements
        if (layout, options) != (reader.inputs.layout, reader.inputs.options):
            try:
                inputs = replace(reader.inputs, layout=layout, options=options)
                result = measure_windows(DatasetReader(inputs))
            except OptionError:
                # For example, Preference takes no `shapes`, and `padding_free` needs `max_tokens`.
                # A sample may also be too long for one choice alone.
                continue
        choices.append(ShapeChoice(name, len(result.shapes), result.padding))
    return choices


def _iterate_variants(reader: DatasetReader) -> Iterator[tuple[str, Layout, BatchingConfig]]:
    """Yield the name of each choice, with the layout and the options that select it."""
    options = reader.inputs.options
    layout = reader.inputs.layout
    assert layout
    if isinstance(layout, PaddingFreeLayout):
        layout = replace(layout, padding_free=False)
    if isinstance(layout, Causal):
        layout = replace(layout, pack=False)
    yield "padded", layout, options
    widths = _propose_widths(reader)
    yield f"shapes={widths}", replace(layout, shapes=widths), options

    # Only padded batches have a choice of bucketing.
    options = replace(options, bucket=None)
    if isinstance(layout, Causal) and options.max_length:
        yield "pack=True", replace(layout, pack=True), options
    elif isinstance(layout, Causal) and options.max_tokens:
        row_options = replace(options, max_length=options.max_tokens)
        yield f"pack=True, max_length={options.max_tokens}", replace(layout, pack=True), row_options
    if isinstance(layout, Causal) and options.max_length:
        yield 'pack="concatenate"', replace(layout, pack="concatenate"), options
    if isinstance(layout, PaddingFreeLayout):
        yield "padding_free=True", replace(layout, padding_free=True), options


def _propose_widths(reader: DatasetReader) -> tuple[int, ...]:
    """Return doubling widths, and a last one that holds the longest sample."""
    options = reader.inputs.options
    max_cost = int(reader.stats.counts.nonzero()[0][-1])
    limits = (max_cost + -max_cost % _WIDTH_MULTIPLE, options.max_length, options.max_tokens)
    max_width = min(filter(None, limits), default=1)
    widths = []
    width = _MIN_SHAPE_WIDTH
    while width < max_width:
        widths.append(width)
        width *= 2
    return (*widths, max_width)
