"""The measurements of a window that a plan needs and that the index cannot give.

Which windows must be measured depends on earlier measurements. So a planning function that may
need one is a generator: it yields a request, and the caller sends the measurement back as a plain
value. `WindowReader` (`read/windows.py`) does that, and all I/O stays there.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

from shardstream.plan.batcher import WindowContents, WindowPlan
from shardstream.plan.rng import Draw


class CutRequest(NamedTuple):
    """Asks for `contents` cut into at most `max_batches` batches, by the loaded lengths."""

    window_index: int
    contents: WindowContents
    max_batches: int
    draw: Draw


class WorkRequest(NamedTuple):
    """Asks for an array with a model's work for each batch of `window`."""

    window_index: int
    window: WindowPlan


type MeasurementRequest = CutRequest | WorkRequest
# A computation that returns a `T` once its requests have been answered.
type Planning[T] = Generator[MeasurementRequest, Any, T]
