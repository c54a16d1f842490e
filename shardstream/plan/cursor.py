"""A position in training, and the JSON value that users store for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from shardstream.errors import StateError, VersionError

# A state is a number of steps, so it is valid only while the order stays the same. A change of
# order raises the version, and earlier states finish their epoch in the earlier order.
STATE_VERSION = 3
# The start of the option that identifies the values of an added field.
VALUES_PREFIX = "field "
# Sums of two values of a state still fit in int64.
_MAX_STATE_VALUE = 2**62 - 1


class Topology(NamedTuple):
    """How the steps of an epoch are distributed."""

    ranks: int
    lanes: int  # for each rank: its worker count, or 1 without workers
    step_multiple: int


class Segment(NamedTuple):
    """Steps that were delivered under one topology. States store the fields in this order."""

    ranks: int
    lanes: int
    step_multiple: int
    steps: int

    @property
    def topology(self) -> Topology:
        return Topology(self.ranks, self.lanes, self.step_multiple)


@dataclass(frozen=True)
class Cursor:
    """An epoch, and how much of it has been delivered."""

    epoch: int
    segments: tuple[Segment, ...] = ()
    # The block count of each dataset when the epoch began, so that an append does not change that
    # epoch. None means all blocks.
    blocks: tuple[int, ...] | None = None
    # The state version under which the epoch began.
    version: int = STATE_VERSION

    @property
    def steps(self) -> int:
        """The number of delivered steps."""
        return sum(segment.steps for segment in self.segments)

    @property
    def started_epoch_count(self) -> int:
        """The number of epochs that have begun."""
        if self.segments:
            return self.epoch + 1
        return self.epoch

    def with_topology(self, topology: Topology) -> Self:
        """Return the same position, with a last segment that has `topology`."""
        segments = tuple(segment for segment in self.segments if segment.steps)
        if not segments or segments[-1].topology != topology:
            segments += (Segment(*topology, 0),)
        return replace(self, segments=segments)

    def advance(self, step_count: int) -> Self:
        """Return the position `step_count` steps further along the last segment."""
        *earlier, last = self.segments
        return replace(self, segments=(*earlier, last._replace(steps=last.steps + step_count)))

    def seek(self, step: int) -> Self:
        """Return the position from which `step` of the epoch, past or future, is delivered."""
        segments = []
        for segment in self.segments:
            if step < segment.steps or segment is self.segments[-1]:
                break
            segments.append(segment)
            step -= segment.steps
        return replace(self, segments=(*segments, segment._replace(steps=step)))


class StateCodec(NamedTuple):
    """Converts cursors to states and back.

    Attributes:
        describe: Returns the keys of a state that determine the order of a cursor's epoch: `data`
            and `options` for a dataset, and `stream` for a stream.
    """

    describe: Callable[[Cursor], dict[str, Any]]

    def dump(self, cursor: Cursor) -> dict[str, Any]:
        """Return the state of `cursor`, which contains only JSON values."""
        return {
            "version": cursor.version,
            "epoch": cursor.epoch,
            "progress": [list(segment) for segment in cursor.segments],
            **self.describe(cursor),
        }

    def load(self, state: Mapping[str, Any], strict: bool = True) -> Cursor:
        """Return the cursor of `state`.

        A state of other data or options raises `StateError` if `strict`, and otherwise gives the
        start of the next unstarted epoch.
        """
        cursor = parse_state(state, is_stream="stream" in self.describe(Cursor(0)))
        mismatch = self._describe_mismatch(state, cursor)
        if not mismatch:
            return cursor
        next_epoch = cursor.epoch
        if cursor.steps:
            next_epoch += 1
        if strict:
            raise StateError(
                f"This state cannot resume this dataset: {mismatch}.",
                remedy="Use the data and options that it was saved with. Or continue from the next "
                f"epoch, with set_epoch({next_epoch}) instead of loading it, or with "
                "strict=False.",
            )
        return Cursor(next_epoch)

    def _describe_mismatch(self, state: Mapping[str, Any], cursor: Cursor) -> str:
        current = self.describe(cursor)
        saved = flatten_state({name: state[name] for name in current})
        # A field that the run had not read cannot have changed for it. Where one affects the order,
        # another option differs too.
        expected = {
            name: value
            for name, value in flatten_state(current).items()
            if name in saved or not name.startswith(VALUES_PREFIX)
        }
        return describe_differences(saved, "in the state", expected, "here")


def flatten_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with the entries of its `options` at the top level."""
    other_entries = {name: value for name, value in state.items() if name != "options"}
    return {**state.get("options", {}), **other_entries}


def describe_differences(
    first: Mapping[str, Any], first_label: str, second: Mapping[str, Any], second_label: str
) -> str:
    """Return the entries in which `first` and `second` differ, each value with its label."""
    return "; ".join(
        f"{name} is {first.get(name)!r} {first_label} but {second.get(name)!r} {second_label}"
        for name in {**second, **first}
        if first.get(name) != second.get(name)
    )


def parse_state(state: Any, is_stream: bool) -> Cursor:
    """Return the cursor of `state`, which must be a stream's if `is_stream` and else a dataset's.

    Raises:
        StateError: `state` is malformed.
        VersionError: `state` is from a later release.
    """
    try:
        cursor = _parse_cursor(state, is_stream)
    except KeyError, TypeError:
        cursor = None
    if cursor is None:
        owner = "Stream" if is_stream else "dataset"
        raise StateError(
            f"{state!r:.80} is not a shardstream state of a {owner}. "
            "Pass batch.state or Loader.state_dict()."
        )
    return cursor


def _parse_cursor(state: Any, is_stream: bool) -> Cursor | None:
    """Return None if a value of `state` is invalid."""
    if state["version"] > STATE_VERSION:
        raise VersionError(
            f"This state has version {state['version']}, and this shardstream reads up to "
            f"version {STATE_VERSION}. Upgrade shardstream to resume from it."
        )
    segments = tuple(Segment(*segment) for segment in state["progress"])
    blocks = None
    if is_stream:
        # A stream cannot change its topology within an epoch.
        is_valid = "stream" in state and len(segments) < 2
    else:
        is_valid = isinstance(state["options"], Mapping)
        blocks = state["data"]["blocks"]
        blocks = tuple(blocks) if isinstance(blocks, list) else (blocks,)
    counts = [state["epoch"]]
    sizes = [state["version"], *(blocks or ())]
    for segment in segments:
        counts.append(segment.steps)
        sizes.extend(segment.topology)
    if not (is_valid and _are_valid_ints(counts, 0) and _are_valid_ints(sizes, 1)):
        return None
    return Cursor(state["epoch"], segments, blocks, state["version"])


def _are_valid_ints(values: list[Any], min_value: int) -> bool:
    # `isinstance` would accept booleans.
    return all(type(value) is int and min_value <= value <= _MAX_STATE_VALUE for value in values)
