"""Giving a worker that forkserver or spawn starts what a forked one would have inherited.

That is the environment, the values that only the rank's main process can compute (`ParentValue`),
and the dataset with its lambdas, closures and local classes (`WorkerArgument`).
"""

import io
import os
import pickle
import sys
import weakref
from collections import ChainMap
from collections.abc import Buffer, Callable
from contextvars import ContextVar, copy_context
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, SupportsIndex

import cloudpickle
import torch
import torch.distributed as dist

from shardstream.batch.segments import KERNEL_MODULE
from shardstream.errors import OptionError
from shardstream.integrations.cloudpickle import UserCodePickler
from shardstream.integrations.multiprocessing import (
    ChildMessage,
    check_main_guard,
    preload_modules,
    replace_environment,
    start_parent_watchdog,
)
from shardstream.integrations.torch import find_enclosing_data_loader
from shardstream.loader.shared_buffers import SharedBuffers

# Importing these does not initialize CUDA, which would break the fork server's children.
_PRELOADED_MODULES = (
    "shardstream.read.dataset",
    "shardstream.loader.loader",
    "shardstream.read.random_access",
    "shardstream.stream.stream",
)
_is_dumping = ContextVar("is_dumping", default=False)
_parent_value_functions: dict[str, Callable[[], Any]] = {}
_received_parent_values: dict[str, Any] = {}
_IMMUTABLE_TYPE_FLAG = 1 << 8  # set on built-in types, which cloudpickle also reduces
# Classes that no worker can import, by their id in the parent process.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_class_ids: dict[type, int] = {}


class ParentValue[T]:
    """A value that only a rank's main process can compute, and that is sent to its workers.

    Args:
        name: Identifies the value between processes.
        compute: Returns the value. It is called on each use, except in a worker that received it.
    """

    def __init__(self, name: str, compute: Callable[[], T]) -> None:
        self._name = name
        self._compute = compute
        _parent_value_functions[name] = compute

    def get(self) -> T:
        """Return the value, or raise the `OptionError` that computing it raised."""
        if not _received_parent_values:
            message = ChildMessage.get_received()
            if message:
                _load_parent_values(message)
        if self._name not in _received_parent_values:
            return self._compute()
        value: T = _received_parent_values[self._name]
        if isinstance(value, OptionError):
            raise value
        return value


def _dump_parent_values() -> bytes:
    values = {}
    for name, compute in _parent_value_functions.items():
        try:
            values[name] = compute()
        except OptionError as error:
            # The error matters only if the worker requests this value.
            values[name] = error
    return pickle.dumps(values)


def _load_parent_values(payload: bytes) -> None:
    _received_parent_values.update(pickle.loads(payload))


def _is_data_loader_starting_workers() -> bool:
    data_loader = find_enclosing_data_loader()
    return bool(data_loader and data_loader.launch_id)


def _make_child_message() -> bytes:
    if _is_data_loader_starting_workers():
        return _dump_parent_values()
    return b""


# A user's dataset may open a ShardDataset inside its worker. Then no `WorkerArgument` is pickled.
ChildMessage.set_provider(_make_child_message)


class WorkerArgument:
    """A base class for objects that may hold user code, and that a worker gets as an argument.

    Pickling one is the only call that a plain DataLoader makes before it starts a worker.
    """

    def _is_starting_worker(self) -> bool:
        """Return whether the new process is a worker. A launcher may also send this to a rank."""
        return _is_data_loader_starting_workers()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        popen = get_spawning_popen()
        if popen is None or _is_dumping.get() or not self._is_starting_worker():
            return super().__reduce_ex__(protocol)
        check_main_guard("num_workers=0")
        if popen.method == "forkserver":
            module_names = [name for name in _PRELOADED_MODULES if name in sys.modules]
            # Only the workers make batches, so this process may never import the kernel itself.
            preload_modules([*module_names, KERNEL_MODULE])
        payload, buffers = _dump_argument(self)
        return _initialize_worker, (_get_environment(), _dump_parent_values(), payload, buffers)


def _dump_argument(value: object) -> tuple[bytes, SharedBuffers]:
    # A `WorkerArgument` may contain others, which must then be pickled in the ordinary way.
    context = copy_context()
    context.run(_is_dumping.set, True)
    try:
        return context.run(_dump_for_worker, value)
    except (TypeError, pickle.PicklingError) as error:
        raise OptionError(
            f"The dataset or one of its functions cannot be pickled for workers: {error}. Create "
            "that object inside the function that uses it, or pass num_workers=0."
        ) from error


def _get_environment() -> dict[str, str]:
    environment = dict(os.environ)
    has_rank = {"RANK", "WORLD_SIZE"} <= environment.keys()
    if not has_rank and dist.is_available() and dist.is_initialized():
        # A worker has no process group. Sources such as webdataset's then split by these.
        environment["RANK"] = str(dist.get_rank())
        environment["WORLD_SIZE"] = str(dist.get_world_size())
    return environment


def _initialize_worker(
    environment: dict[str, str], parent_values: bytes, payload: bytes, buffers: list[Buffer]
) -> Any:
    start_parent_watchdog()
    replace_environment(environment)
    _load_parent_values(parent_values)
    return _load_in_worker(payload, buffers)


class _WorkerPickler(UserCodePickler):
    """cloudpickle, with the reducers that pass shared memory and pipes to a starting process."""

    def __init__(self, file: io.BytesIO, buffers: SharedBuffers) -> None:
        process_reducers: Any = ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, process_reducers)
        self.classes_by_id: dict[int, type] = {}
        super().__init__(file, buffer_callback=buffers.add)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_shared():  # type: ignore[no-untyped-call]
            # torch would move it to shared memory, and a worker takes at most 256 descriptors.
            return pickle.loads, (cloudpickle.dumps(value),)
        reduced = super().reducer_override(value)
        is_class = isinstance(value, type) and not value.__flags__ & _IMMUTABLE_TYPE_FLAG
        if is_class and reduced is not NotImplemented:
            self.classes_by_id[id(value)] = value
        return reduced


def _dump_for_worker(value: object) -> tuple[bytes, SharedBuffers]:
    """Pickle `value` for the process that is being started. Shared tensors stay shared."""
    file = io.BytesIO()
    buffers = SharedBuffers()
    pickler = _WorkerPickler(file, buffers)
    pickler.dump(value)
    # The same pickler writes the classes, so that they unpickle to the objects that `value` uses.
    classes = list(pickler.classes_by_id.values())
    pickler.dump([(id(cls), cls.__qualname__, cls) for cls in classes])
    _sent_classes.update(pickler.classes_by_id)
    return file.getvalue(), buffers


def _load_in_worker(payload: bytes, buffers: list[Buffer]) -> Any:
    """Unpickle what `_dump_for_worker` made, and let instances of its classes be returned."""
    unpickler = pickle.Unpickler(io.BytesIO(payload), buffers=buffers)
    value = unpickler.load()
    for class_id, qualified_name, received_class in unpickler.load():
        # cloudpickle drops the qualified name, which a repr shows.
        received_class.__qualname__ = qualified_name
        _received_class_ids[received_class] = class_id
        _replace_in_main_module(received_class)
    if _received_class_ids:
        # A DataLoader returns items through this pickler, which looks classes up by name.
        ForkingPickler.reducer_override = ResultPickler.reducer_override  # type: ignore[method-assign,assignment]
    return value


def _replace_in_main_module(received_class: type) -> None:
    """Make the script's other functions, such as a `collate_fn`, use the class that was sent."""
    if received_class.__module__ != "__main__":
        return
    # The functions of a re-imported script keep a namespace that is not their module's.
    for function in list(vars(sys.modules["__main__"]).values()):
        if not isinstance(function, FunctionType) or function.__module__ != "__mp_main__":
            continue
        if isinstance(function.__globals__.get(received_class.__qualname__), type):
            function.__globals__[received_class.__qualname__] = received_class


class ResultPickler(pickle.Pickler):
    """Pickles a class that came from the parent process as a reference to the original."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _received_class_ids:
            return _get_sent_class, (_received_class_ids[value],)
        return NotImplemented


def _get_sent_class(class_id: int) -> type:
    return _sent_classes[class_id]
