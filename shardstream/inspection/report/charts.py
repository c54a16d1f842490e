"""Charts as inline SVG. They contain only numbers: the template escapes all text of users."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pygal
from markupsafe import Markup
from pygal.style import Style

from shardstream.inspection.length_distribution import LengthDistribution
from shardstream.inspection.report.counts import ShareInterval

# Okabe and Ito's palette, which people with any common colour vision deficiency can distinguish.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
_STYLE = Style(
    background="transparent",
    plot_background="transparent",
    foreground="#444",
    foreground_strong="#222",
    foreground_subtle="#ccc",
    opacity="1",
    font_family="sans-serif",
    label_font_size=12,
    major_label_font_size=12,
    title_font_size=12,
    colors=COLORS,
)
_OPTIONS = {
    "style": _STYLE,
    "height": 240,
    "margin": 10,
    "show_legend": False,
    "truncate_label": -1,
    "disable_xml_declaration": True,
    "js": [],  # by default, pygal loads a script from the internet
}
_MAX_AXIS_LABELS = 6


def draw_histogram(histogram: LengthDistribution) -> Markup:
    """Return the chart of `histogram`."""
    chart = pygal.Bar(
        width=520,
        x_title="tokens",
        y_title="samples",
        show_minor_x_labels=False,
        x_labels_major_count=_MAX_AXIS_LABELS,
        max_scale=6,
        order_min=0,
        value_formatter=lambda count: f"{count:,.0f}",
        **_OPTIONS,
    )
    labels = [f"{first:,}" for first, _, _ in histogram.bins]
    first, last, _ = histogram.bins[-1]
    if last > first:
        labels[-1] += "+"
    chart.x_labels = labels
    chart.add("", [count for _, _, count in histogram.bins])
    return _render_chart(chart)


def draw_shares(intervals: Sequence[ShareInterval], color_indices: Sequence[int]) -> Markup:
    """Return a stacked bar for each interval. Source `i` has `COLORS[color_indices[i]]`."""
    chart = pygal.StackedBar(
        width=1060,
        x_title="position in the epoch",
        y_title="samples",
        range=(0, 100),
        y_labels=[0, 25, 50, 75, 100],
        value_formatter=lambda percentage: f"{percentage:.0f}%",
        **_OPTIONS,
    )
    chart.x_labels = [f"{interval.start_fraction:.0%}" for interval in intervals]
    counts = np.array([np.bincount(color_indices, interval.counts) for interval in intervals])
    for percentages in (100 * counts / counts.sum(1, keepdims=True)).T:
        chart.add("", percentages.tolist())
    return _render_chart(chart)


def _render_chart(chart: Any) -> Markup:
    chart.add_xml_filter(_remove_script_and_title)
    return Markup(chart.render())


def _remove_script_and_title(root: Any) -> Any:
    """Remove pygal's configuration script, and the title that a browser shows as a tooltip."""
    definitions = root.find("defs")
    for script in definitions.findall("script"):
        definitions.remove(script)
    root.remove(root.find("title"))
    return root
