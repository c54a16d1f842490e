"""The README's chart."""

from collections.abc import Mapping

_TITLE = "Pairs a second on one core, read as shuffled, bucketed, padded tensors"
# In pixels.
_LABEL_WIDTH = 170
_MAX_BAR_WIDTH = 420
_ROW_HEIGHT = 26


def render_bar_chart(rates: Mapping[str, float]) -> str:
    """Return an SVG of `rates` with the first highlighted, on an opaque background."""
    highlighted_name = next(iter(rates))
    max_rate = max(rates.values())
    height = 44 + _ROW_HEIGHT * len(rates)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="10" y="22" font-weight="bold">{_TITLE}</text>',
    ]
    for row, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        top = 36 + _ROW_HEIGHT * row
        width = _MAX_BAR_WIDTH * rate / max_rate
        color = "#1f6feb" if name == highlighted_name else "#999"
        lines += [
            f'<text x="{_LABEL_WIDTH - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="18" fill="{color}"/>',
            f'<text x="{_LABEL_WIDTH + width + 6:.1f}" y="{top + 14}">{rate / 1e3:,.0f}k</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
