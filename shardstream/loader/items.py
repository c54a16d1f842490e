"""What a dataset yields, and how it travels from a worker to the training loop."""

import copy
import json
import pickle
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np
import torch

from shardstream.batch.window import Window
from shardstream.errors import OptionError, StateError
from shardstream.integrations.packing import has_segments, install_packing_guard
from shardstream.integrations.torch import is_rebuilding, register_batch_type
from shardstream.ragged import Array, compute_offsets

# torch shares each tensor through a file descriptor, which is slower for anything smaller.
_MAX_INLINE_ELEMENTS = 2**20
_INLINE_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_INLINE_DTYPES |= {torch.bfloat16, torch.float16, torch.float32, torch.float64}


class _Item(dict[str, Any]):
    """A dict with attributes, which survive copying, pinning and pickling."""

    is_filler: bool = False
    """True if this only repeats a sample to keep the ranks in step."""

    # Identifies the item in the plan of its epoch, on any topology.
    _plan_key: int

    def copy(self) -> Self:
        clone = dict.__new__(type(self))
        clone.update(self)
        clone.__dict__.update(self.__dict__)
        return clone

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        values = {}
        for key, value in self.items():
            if _is_small_tensor(value):
                value = _InlineTensor(value)
            values[key] = value
        return _rebuild_item, (type(self), values), self.__dict__


class _InlineTensor:
    """A tensor that is pickled as its bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        return reduce_tensor(self._tensor)


class _TaggedKey(str):
    """A key that remembers the attributes of the batch that it came from."""

    attributes: dict[str, Any]


class Sample(_Item):
    """One sample: field names to int64 arrays of ids, numbers, strings and float arrays."""

    index: int
    """The sample's index in write order."""

    source: int
    """In a `Mix`, the index of the sample's source in `dataset.sources`."""


class Batch(_Item, OrderedDict[str, Any]):
    """The keyword arguments of a model, so that `model(**batch)` works."""

    indices: Array
    """Each row's index in write order."""

    sources: Array
    """In a `Mix`, the index of each row's source in `dataset.sources`."""

    num_tokens: int
    """The number of tokens that the loss is taken over: 0 in a filler."""

    # Each row's share of `num_tokens`. Only a stream's batch has it, in case it must be split.
    row_tokens: Array
    # A string says why the batch has no weight.
    _loss_weight: float | str = "Take it from an update of Loader.updates()."
    # All batches of an iteration share one JSON string, so `state` costs nothing until it is read.
    _start_state: str = ""
    _step_count: int

    # FSDP2's input cast keeps the class of an OrderedDict, and turns any other dict into a plain
    # one. That is the only reason for the base class, so these operators stay those of dict.
    __eq__ = dict.__eq__
    __ne__ = dict.__ne__
    __or__ = dict.__or__  # type: ignore[assignment]
    __ror__ = dict.__ror__  # type: ignore[assignment]
    __repr__ = dict.__repr__

    def __setitem__(self, key: str, value: Any) -> None:
        # A framework is rebuilding a batch from the keys of another.
        if type(key) is _TaggedKey:
            self.__dict__.update(key.attributes)
            key = str(key)
        super().__setitem__(key, value)

    def keys(self) -> Any:
        if not is_rebuilding("keys"):
            return super().keys()
        return self._copy_with_tagged_keys().keys()

    def items(self) -> Any:
        if not is_rebuilding("items"):
            return super().items()
        return self._copy_with_tagged_keys().items()

    def _copy_with_tagged_keys(self) -> dict[str, Any]:
        """Return a plain dict whose keys carry the attributes to a batch that is built from it."""
        tagged = {}
        for key, value in super().items():
            if type(key) is str:
                key = _TaggedKey(key)
                key.attributes = self.__dict__
            tagged[key] = value
        return tagged

    @property
    def state(self) -> dict[str, Any]:
        """A small JSON value, the same on every rank, from which to resume after this batch."""
        if not self._start_state:
            raise StateError("This batch has no state. Read its stream through shardstream.Loader.")
        state: dict[str, Any] = json.loads(self._start_state)
        state["progress"][-1][-1] += self._step_count
        return state

    @property
    def loss_weight(self) -> float:
        """The factor for this batch's mean loss that makes an update a mean over all its tokens."""
        if isinstance(self._loss_weight, str):
            raise OptionError(f"This batch has no loss_weight. {self._loss_weight}")
        return self._loss_weight

    def set_state(self, start_state: str, step_count: int) -> None:
        """Set `state` to `step_count` steps after `start_state`, which is a state as JSON text."""
        self._start_state = start_state
        self._step_count = step_count

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Return the batch with its tensors on `device`, and the same attributes.

        Args:
            device: The target device.
            non_blocking: As for `Tensor.to`.
        """
        return move_to_device(self, torch.device(device), non_blocking)


def make_batches(
    window: Window, rows: Array, sizes: Array, indices: Array, sources: Array | None = None
) -> Iterator[tuple[Batch, Array]]:
    """Yield each `Batch`, and the number of loss tokens in each of its rows.

    Args:
        window: Holds the samples.
        rows: The samples of `window`, in the order of the batches.
        sizes: The number of samples in each batch.
        indices: The dataset index of each of `rows`.
        sources: In a mix, the source index of each of `rows`.
    """
    # This is faster than `Batch.__setitem__`, and none of these keys is tagged.
    set_item = OrderedDict.__setitem__
    edges = pairwise(compute_offsets(sizes).tolist())
    for (first, stop), (arrays, tokens) in zip(
        edges, window.iter_batches(rows, sizes), strict=True
    ):
        batch = Batch()
        for name, value in arrays.items():
            if type(value) is np.ndarray:
                set_item(batch, name, torch.from_numpy(value))
            else:
                set_item(batch, name, value)
        if has_segments(arrays):
            install_packing_guard()
        # A view would keep the indices of the entire window in memory.
        batch.indices = indices[first:stop].copy()
        batch.num_tokens = int(np.add.reduce(tokens))
        if sources is not None:
            batch.sources = sources[first:stop].astype(np.int64)
        yield batch, tokens


def move_to_device[T](item: T, device: torch.device, non_blocking: bool) -> T:
    """Return `item` with every tensor in it on `device`. `non_blocking` is as for `Tensor.to`."""
    moved: Any = item
    if isinstance(item, dict):
        moved = copy.copy(item)
        moved.update(
            (key, move_to_device(value, device, non_blocking)) for key, value in item.items()
        )
    elif isinstance(item, list | tuple):
        moved = _rebuild_sequence(
            item, [move_to_device(value, device, non_blocking) for value in item]
        )
    elif hasattr(item, "to"):
        moved = item.to(device, non_blocking=non_blocking)
    return cast(T, moved)


def pin_memory(item: Any) -> Any:
    """Return `item` with every tensor in it in pinned memory."""
    if hasattr(item, "pin_memory"):
        return item.pin_memory()
    if isinstance(item, MutableMapping):
        pinned = copy.copy(item)
        pinned.update({key: pin_memory(value) for key, value in item.items()})
        return pinned
    if isinstance(item, list | tuple):
        return _rebuild_sequence(item, [pin_memory(value) for value in item])
    return item


def _rebuild_sequence(original: Sequence[Any], values: list[Any]) -> Any:
    # A named tuple's constructor takes separate arguments, and its `_make` takes an iterable.
    constructor: Any = getattr(original, "_make", type(original))
    return constructor(values)


def supports_async_copy(device: torch.device | None) -> bool:
    """Return whether `device` is an accelerator that copies from pinned memory without blocking."""
    accelerator = torch.accelerator.current_accelerator()
    if device is None or accelerator is None:
        return False
    # torch's DataLoader does not pin for MPS either, where pinning raises.
    return device.type == accelerator.type and device.type != "mps"


def _is_small_tensor(value: object) -> bool:
    return (
        type(value) is torch.Tensor and _can_inline(value) and value.numel() <= _MAX_INLINE_ELEMENTS
    )


def _can_inline(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return (
        is_dense and tensor.dtype in _INLINE_DTYPES and not (tensor.requires_grad or vars(tensor))
    )


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Pickle `tensor` as raw bytes, with int64 in the narrowest dtype that holds it."""
    if not _can_inline(tensor):
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-untyped-call]
    is_bfloat16 = tensor.dtype is torch.bfloat16
    if is_bfloat16:
        # NumPy has no bfloat16, so the bits are sent as integers.
        tensor = tensor.view(torch.int16)
    array = tensor.numpy()
    wire_dtype: str = array.dtype.char
    if tensor.dtype is torch.int64 and array.size:
        wire_dtype = _choose_wire_dtype(array)
    data = array.astype(wire_dtype, copy=False).tobytes()
    return _rebuild_tensor, (data, wire_dtype, array.dtype.char, array.shape, is_bfloat16)


def _choose_wire_dtype(array: Array) -> str:
    # `~` maps the minimum of a signed dtype to its maximum.
    magnitude = max(int(array.max()), ~int(array.min()))
    if magnitude < 2**7:
        return "b"
    if magnitude < 2**15:
        return "h"
    if magnitude < 2**31:
        return "i"
    return array.dtype.char


def _rebuild_tensor(
    data: bytes, wire_dtype: str, dtype: str, shape: Any, is_bfloat16: bool
) -> torch.Tensor:
    tensor = torch.from_numpy(np.ndarray(shape, wire_dtype, data).astype(dtype))
    if is_bfloat16:
        return tensor.view(torch.bfloat16)
    return tensor


def _rebuild_item(item_type: type[_Item], values: dict[str, Any]) -> _Item:
    item = dict.__new__(item_type)
    item.update(values)
    # A worker made the batch, and the model is in this process.
    if has_segments(values):
        install_packing_guard()
    return item


def _collate_batches(batches: Sequence[Batch], **_: Any) -> Batch:
    """Replace torch's default collation, which would stack batches along a new dimension."""
    if len(batches) > 1:
        raise OptionError(
            "This dataset yields whole batches, which a DataLoader must not batch again. "
            "Pass batch_size=None to the DataLoader, and size batches on the dataset."
        )
    return batches[0]


register_batch_type(Batch, _collate_batches)
