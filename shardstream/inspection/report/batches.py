"""The first batches of an epoch, with the position and the loss mask of every token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardstream.format.schema import IGNORE_INDEX, Field
from shardstream.inspection.steps import load_batch
from shardstream.plan.cursor import Cursor
from shardstream.plan.shape import Placement
from shardstream.ragged import Array, concatenate_ranges
from shardstream.read.reader import DatasetReader
from shardstream.read.windows import LoadedWindow, WindowReader

# Each batch may lie in another window, so these limits bound the bytes that are read.
MAX_RANKS = 8
_MAX_STEPS = 6
_MAX_BATCHES = 16


@dataclass(frozen=True)
class BatchSide:
    """One side of a batch, such as its sources or its targets.

    Attributes:
        name: The name of the layout's template.
        field: The first field of that template.
        placement: The shape of the tensor, and the position of each sample in it.
        ids: The ids of all samples, end to end. None for a float array.
        is_learned: The loss mask of the flattened tensor, or None if the side has no token loss.
    """

    name: str
    field: Field
    placement: Placement
    ids: Array | None
    is_learned: Array | None


@dataclass(frozen=True)
class InspectedBatch:
    """The batch of one rank at one step. `indices` and `sources` are those of `Batch`."""

    step: int
    rank: int
    indices: Array
    sources: Array | None
    is_filler: bool
    work: float
    sides: list[BatchSide]
    scalars: dict[str, list[Any]]  # by number or string field: the value of each sample


def inspect_first_steps(reader: DatasetReader, start: Cursor) -> list[list[InspectedBatch]]:
    """Return, for each of the first steps from `start`, the batches of the first ranks."""
    world_size, lane_count, _ = start.segments[-1].topology
    rank_count = min(world_size, MAX_RANKS)
    window_reader = WindowReader(reader, start)
    schedule = window_reader.build_schedule()
    step_count = min(schedule.step_count, _MAX_STEPS, _MAX_BATCHES // rank_count)
    steps: list[list[InspectedBatch]] = [[] for _ in range(step_count)]
    # Ranks are the outer loop, because a rank's consecutive batches usually share a window.
    for rank in range(rank_count):
        for step in range(step_count):
            loaded, is_filler = load_batch(window_reader, schedule, rank, step, lane_count)
            steps[step].append(_inspect_batch(loaded, step, rank, is_filler))
    return steps


def _inspect_batch(loaded: LoadedWindow, step: int, rank: int, is_filler: bool) -> InspectedBatch:
    window = loaded.window
    rows = loaded.rows
    sizes = np.array([len(rows)])
    mask_names = {name for name, side in window.sequences.items() if side.template.is_mask}
    names = [name for name in window.sides if name not in mask_names]
    placements = window.place_rows(rows, sizes)
    [(tensors, _)] = window.iter_batches(rows, sizes)
    loss_masks = _find_loss_masks(tensors, placements)

    sides = []
    for name, placement, is_learned in zip(names, placements, loss_masks, strict=True):
        side = window.sides[name]
        ids = None
        if side.values.dtype.kind != "f":
            segments = side.get_segments(rows)
            # Transposed, so that the parts of each sample are consecutive.
            positions = concatenate_ranges(segments.starts.T.ravel(), segments.lengths.T.ravel())
            ids = side.values[positions]
        sides.append(BatchSide(name, side.field, placement, ids, is_learned))

    scalars = {}
    for name, column in window.columns.items():
        field = window.collator.schemas[0].get(name)
        if field and field.kind == "string":
            scalars[name] = column.take(rows).to_strings()
        elif column.lengths is None:
            scalars[name] = column.values[rows].tolist()
    [work] = window.estimate_work(rows, sizes).tolist()
    return InspectedBatch(
        step, rank, loaded.indices, loaded.sources, is_filler, work, sides, scalars
    )


def _find_loss_masks(tensors: Mapping[str, Any], placements: list[Placement]) -> list[Array | None]:
    """Return each side's flattened loss mask.

    The masks come from the tensors that the model gets, so they show a custom layout's faults too.
    """
    shapes = [tuple(placement.shapes[0]) for placement in placements]
    cell_counts = [height * width for height, width in shapes]
    masks: list[Array | None] = [None] * len(placements)
    completion_mask = np.asarray(tensors.get("completion_mask", ()))
    labels = np.asarray(tensors.get("labels", ()))
    if completion_mask.size == sum(cell_counts):
        # A preference batch stacks its sides in one tensor.
        return list(np.split(completion_mask.ravel() != 0, np.cumsum(cell_counts)[:-1]))
    if labels.shape == shapes[-1] and labels.dtype.kind == "i":
        masks[-1] = labels.ravel() != IGNORE_INDEX
    return masks
