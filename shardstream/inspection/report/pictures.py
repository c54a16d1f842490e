"""A side of a batch as SVG paths, in which one unit is one token."""

from dataclasses import dataclass

import numpy as np

from shardstream.inspection.report.batches import BatchSide
from shardstream.ragged import Array, concatenate_ranges

# More rows would be thinner than a pixel.
_MAX_DRAWN_ROWS = 256


@dataclass(frozen=True)
class SidePicture:
    """The paths have one rectangle for each sample, and one for each run of learned tokens."""

    name: str
    height: int
    width: int
    drawn_height: int
    padding: float  # as a fraction of all cells
    samples_path: str
    learned_path: str


def draw_side(side: BatchSide) -> SidePicture:
    """Return the picture of the first rows of `side`."""
    placement = side.placement
    height, width = placement.shapes[0].tolist()
    drawn_height = min(height, _MAX_DRAWN_ROWS)
    # A cell holds the number of its sample, counted from 1, or 0 for padding.
    cells = np.zeros(height * width, np.int64)
    sample_numbers = np.arange(1, len(placement.lengths) + 1)
    positions = concatenate_ranges(placement.starts, placement.lengths)
    cells[positions] = sample_numbers.repeat(placement.lengths)
    learned_path = ""
    if side.is_learned is not None:
        learned_path = _trace_runs(side.is_learned.reshape(height, width)[:drawn_height])
    return SidePicture(
        name=side.name,
        height=height,
        width=width,
        drawn_height=drawn_height,
        padding=1 - len(positions) / len(cells) if len(cells) else 0,
        samples_path=_trace_runs(cells.reshape(height, width)[:drawn_height]),
        learned_path=learned_path,
    )


def _trace_runs(cells: Array) -> str:
    """Return a rectangle for each run of equal nonzero values in a row of `cells`."""
    rectangles = []
    for y, row in enumerate(cells.astype(np.int64)):
        bounds = np.flatnonzero(np.diff(row, prepend=-1, append=-1))
        for x, length in zip(bounds[:-1].tolist(), np.diff(bounds).tolist(), strict=True):
            if row[x]:
                rectangles.append(f"M{x} {y}h{length}v1h-{length}z")
    return "".join(rectangles)
