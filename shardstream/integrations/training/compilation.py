"""What a compiled step needs when all batches have one shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardstream.integrations.model.description import describe_dataset

_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def has_static_shape(dataset: Any) -> bool:
    """Return whether `dataset` makes packed or padding-free batches, which all have one shape."""
    batch_shape = describe_dataset(dataset).batch_shape
    return batch_shape is not None and not batch_shape.has_row_per_sample


def uses_cuda_graphs(args: Any) -> bool:
    """Return whether the training arguments `args` compile the model to CUDA graphs."""
    return (
        args.torch_compile_mode in _CUDA_GRAPH_MODES or args.torch_compile_backend == "cudagraphs"
    )


@contextmanager
def run_cuda_graph_step(model: torch.nn.Module, keeps_gradients: bool) -> Iterator[None]:
    """Start a step, whose CUDA graphs overwrite the outputs of the previous step.

    With `keeps_gradients`, new gradients are copied out of the graphs' memory, so that the next
    batch can add to them. Allocating zeros instead would apply weight decay to unused parameters.
    """
    # Otherwise each call without gradients starts a step, and invalidates the call before it.
    torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
    parameters = []
    if keeps_gradients:
        parameters = [parameter for parameter in model.parameters() if parameter.grad is None]
    yield
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
