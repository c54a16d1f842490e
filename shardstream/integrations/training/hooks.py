"""Temporary hooks on the calls of a module. They run outside its compiled forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# From a call's positional and keyword arguments to those that the module gets.
type InputConverter = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, dict[str, Any]]]


@contextmanager
def convert_calls(
    module: torch.nn.Module, convert_inputs: InputConverter, convert_output: Callable[[Any], Any]
) -> Iterator[None]:
    """Convert the arguments of `module` before its other hooks, and its output after them."""
    with (
        module.register_forward_pre_hook(
            lambda _, arguments, keywords: convert_inputs(arguments, keywords),
            prepend=True,
            with_kwargs=True,
        ),
        module.register_forward_hook(lambda _, arguments, output: convert_output(output)),
    ):
        yield


@contextmanager
def record_outputs(modules: Iterable[torch.nn.Module]) -> Iterator[list[Any]]:
    """Yield a list that collects the outputs of `modules`, in the order of their calls."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        for module in modules:
            handle = module.register_forward_hook(lambda _, inputs, output: outputs.append(output))
            stack.enter_context(handle)
        yield outputs
