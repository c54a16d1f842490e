"""Assembles a report from a bounded sample of the data."""

from dataclasses import MISSING, fields
from itertools import chain
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from shardstream.batch.layout import Layout
from shardstream.format.schema import INPUT_IDS, SOURCE, TARGET, is_negative, is_preference
from shardstream.inspection.forecast import forecast_epoch, measure_windows
from shardstream.inspection.report import charts, counts
from shardstream.inspection.report.batches import inspect_first_steps
from shardstream.inspection.report.pictures import draw_side
from shardstream.inspection.report.samples import describe_samples, escape_controls
from shardstream.layouts import resolve_layout
from shardstream.plan.cursor import Cursor
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs
from shardstream.read.views import resolve_members
from shardstream.version import __version__


def choose_default_layout(inputs: ReaderInputs) -> Layout:
    """Return the layout that the field names of the first source suggest."""
    source = next(iter(inputs.sources.values()))
    members = resolve_members(source, iter(inputs.datasets), inputs.tokenizers, inputs.policy)
    schema = members[0].view.schema
    names = [field.name for field in schema.sequence_fields]
    if is_preference(names):
        return resolve_layout("preference")
    if "positive" in names or any(map(is_negative, names)):
        return resolve_layout("bi_encoder")
    if schema.is_joined or INPUT_IDS in names:
        return resolve_layout("causal")
    if SOURCE in names and TARGET in names:
        return resolve_layout("seq2seq")
    if len(names) == 1 and schema.token_fields:
        return resolve_layout("causal")
    return resolve_layout("fields")


def render_report(
    reader: DatasetReader, title: str, *, world_size: int, lane_count: int, step_multiple: int
) -> str:
    """Return the HTML page for epoch 0 of `reader`, on `world_size` ranks of `lane_count` lanes."""
    forecast = forecast_epoch(
        reader, measure_windows(reader), world_size, lane_count, step_multiple
    )
    start = Cursor(0).with_topology(reader.get_topology(world_size, lane_count, step_multiple))
    steps = inspect_first_steps(reader, start)
    batches = list(chain.from_iterable(steps))
    # All pictures have one horizontal scale, so that their widths can be compared.
    max_width = max(int(side.placement.shapes[0, 1]) for batch in batches for side in batch.sides)

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["integer"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["escape_controls"] = escape_controls
    return environment.get_template("page.html").render(
        title=title,
        version=__version__,
        options=_describe_options(reader),
        world_size=world_size,
        forecast=forecast,
        histograms=counts.measure_lengths(reader),
        drops=counts.count_drops(reader),
        samples=describe_samples(reader, batches),
        steps=steps,
        max_width=max(max_width, 1),
        mix=_describe_mix(reader),
        draw_side=draw_side,
        draw_histogram=charts.draw_histogram,
    )


def _describe_options(reader: DatasetReader) -> str:
    """Return the layout and the options that differ from their defaults, as Python keywords."""
    layout = reader.inputs.layout
    keywords = [f"layout={type(layout).__name__}({', '.join(_list_keywords(layout))})"]
    return ", ".join([*keywords, *_list_keywords(reader.inputs.options)])


def _list_keywords(value: Any) -> list[str]:
    return [
        f"{field.name}={getattr(value, field.name)!r}"
        for field in fields(value)
        if field.default is not MISSING and getattr(value, field.name) != field.default
    ]


def _describe_mix(reader: DatasetReader) -> dict[str, Any] | None:
    if not reader.inputs.mix:
        return None
    sources = counts.count_sources(reader)
    # The largest sources get a colour each, and the others share the last one.
    order = np.argsort([-source.epoch_count for source in sources], stable=True)
    color_indices = np.minimum(np.argsort(order), len(charts.COLORS) - 1).tolist()
    return {
        "sources": sources,
        "colors": [charts.COLORS[index] for index in color_indices],
        "chart": charts.draw_shares(counts.measure_shares(reader), color_indices),
    }
