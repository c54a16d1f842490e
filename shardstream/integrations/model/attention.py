"""Routing the attention layers of a prepared transformers model.

A layer looks up its attention function at each call, and passes on the model's keyword arguments.
Importing this module wraps that lookup. Registering a function instead would need another
`attn_implementation` in the config, by which transformers and TRL also choose masks and code paths.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from shardstream.errors import OptionError
from shardstream.integrations.model.kernels import (
    AttentionCall,
    compute_attention,
    compute_block_shape,
)
from shardstream.integrations.model.segments import AttentionPlan

PLAN_KEY = "shardstream_plan"
# transformers passes a mask with four dimensions on unchanged, and so builds none of its own.
PLACEHOLDER_SHAPE = (1, 1, 1, 1)
_ROUTED_ATTRIBUTE = "_shardstream_is_routed"
_UNSUPPORTED_ARGUMENTS = ("s_aux", "indices")  # attention sinks and sparse attention

_get_stock_function = AttentionInterface.get_interface


def list_attention_layers(model: torch.nn.Module) -> list[Any]:
    """Return the modules that get their attention function from transformers' registry."""
    layers = []
    for module in model.modules():
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
            layers.append(module)
    return layers


def disable_cudnn_attention(model: torch.nn.Module, has_varying_shapes: bool) -> None:
    """Keep `model` from cuDNN attention, which builds a plan for each new shape."""
    layers = list_attention_layers(model)
    for layer in layers:
        setattr(layer, _ROUTED_ATTRIBUTE, True)
    if has_varying_shapes and not layers:
        # A switch around `forward` would miss the recomputation of gradient checkpointing.
        torch.backends.cuda.enable_cudnn_sdp(False)


def add_relative_bias(layer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Give a T5 layer the bias of one block, in place of [heads, tokens, tokens]. A pre-hook."""
    plan = keywords.get(PLAN_KEY)
    if plan is None or keywords.get("position_bias") is not None:
        return None
    if layer.has_relative_attention_bias:
        shape = compute_block_shape(AttentionCall(plan.segments, is_causal=layer.is_causal))
        bias = layer.compute_bias(
            shape.query_count, shape.key_count, past_seen_tokens=shape.key_offset
        ).contiguous()
    else:
        # Reentrant checkpointing requires that a floating-point output has a gradient.
        bias = arguments[0].flatten()[:1].view(PLACEHOLDER_SHAPE)
    return arguments, {**keywords, "position_bias": bias}


def _get_routed_function(interface: Any, *arguments: Any, **keywords: Any) -> Any:
    return partial(_route_attention, _get_stock_function(interface, *arguments, **keywords))


def _route_attention(
    stock_function: Callable[..., Any], layer: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    if PLAN_KEY in keywords:
        with _exclude_cudnn(arguments):
            return _attend_in_segments(layer, *arguments, **keywords), None
    if not getattr(layer, _ROUTED_ATTRIBUTE, False):
        return stock_function(layer, *arguments, **keywords)
    with _exclude_cudnn(arguments):
        return stock_function(layer, *arguments, **keywords)


def _exclude_cudnn(arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
    if not (arguments and arguments[0].is_cuda):
        return nullcontext()
    has_flash, has_efficient, has_math = _get_enabled_backends()
    backends = []
    if has_flash:
        backends.append(SDPBackend.FLASH_ATTENTION)
    if has_efficient:
        backends.append(SDPBackend.EFFICIENT_ATTENTION)
    if has_math:
        backends.append(SDPBackend.MATH)
    if not backends:  # the caller has selected cuDNN
        return nullcontext()
    return sdpa_kernel(backends)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _get_enabled_backends() -> tuple[bool, bool, bool]:
    cuda: Any = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()


def _attend_in_segments(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> Tensor:
    """Take [rows, heads, width, head size], and return [rows, width, heads, head size]."""
    call = _describe_call(layer, keywords)
    if attention_mask is not None and attention_mask.shape != PLACEHOLDER_SHAPE:
        raise OptionError(f"{type(layer).__name__} builds an attention mask of its own")
    if (query.shape[2], key.shape[2]) != (call.queries.row_width, call.keys.row_width):
        raise OptionError(
            f"{type(layer).__name__} has {query.shape[2]} queries and {key.shape[2]} keys, but the "
            f"padding-free batch has {call.queries.row_width} and {call.keys.row_width}"
        )
    # Under autocast, rotary embeddings and norms return float32.
    dtype = value.dtype
    if torch.is_autocast_enabled(value.device.type):
        dtype = torch.get_autocast_dtype(value.device.type)
    query = query.transpose(1, 2).flatten(0, 1).to(dtype)
    key = key.transpose(1, 2).flatten(0, 1).to(dtype)
    value = value.transpose(1, 2).flatten(0, 1).to(dtype)
    output = compute_attention(query, key, value, call)
    return output.unflatten(0, (call.queries.row_count, -1)).contiguous()  # type: ignore[no-any-return,no-untyped-call]


def _describe_call(layer: Any, keywords: dict[str, Any]) -> AttentionCall:
    for name in _UNSUPPORTED_ARGUMENTS:
        if keywords.get(name) is not None:
            raise OptionError(f"{type(layer).__name__} passes {name} to its attention function")
    plan: AttentionPlan = keywords[PLAN_KEY]
    is_causal = keywords.get("is_causal")
    if is_causal is None:
        is_causal = getattr(layer, "is_causal", True)
    is_cross_attention = plan.source is not None and not is_causal
    call = AttentionCall(
        queries=plan.segments,
        source=plan.source if is_cross_attention else None,
        shared_prompts=plan.shared_prompts,
        is_causal=is_causal,
        scale=keywords.get("scaling"),
        dropout=keywords.get("dropout", 0.0),
        window=keywords.get("sliding_window"),
        softcap=keywords.get("softcap"),
        bias=None if is_cross_attention else keywords.get("position_bias"),
    )
    if call.bias is not None and not hasattr(layer, "has_relative_attention_bias"):
        raise OptionError(f"{type(layer).__name__} has a position bias that is not T5's")
    return call


AttentionInterface.get_interface = _get_routed_function
