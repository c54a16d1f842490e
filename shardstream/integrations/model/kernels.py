"""Attention within the segments of a padding-free batch, with one function for each backend.

Queries, keys, values and outputs have the shape [tokens, heads, head size].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from shardstream.integrations.model.segments import Segments, SharedPrompts, compute_segment_ids
from shardstream.integrations.private_names import check_private_names

check_private_names("torch", torch.ops.aten, "_flash_attention_forward")

_FLEX_BLOCK_SIZE = 128
_ALIGNMENT = 16  # of the mask of the memory-efficient kernel
_MIN_CLASS_LENGTH = 16  # shorter segments are not worth a call of their own


class AttentionCall(NamedTuple):
    """The arguments of one attention layer, other than its query, key and value."""

    queries: Segments
    source: Segments | None = None  # the keys, if this is cross-attention
    shared_prompts: SharedPrompts | None = None
    is_causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  # a key is visible if its distance is less than this
    softcap: float | None = None
    bias: Tensor | None = None  # [1, heads, query_count, key_count] of `BlockShape`

    @property
    def keys(self) -> Segments:
        return self.queries if self.source is None else self.source


class BlockShape(NamedTuple):
    """Self-attention in blocks: block `i` has keys from `i * query_count - key_offset` on.

    The distances between queries and keys are the same in all blocks, and so is a relative bias.
    """

    query_count: int
    key_count: int
    key_offset: int

    def locate_bias(self, query_index: Tensor, key_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and the column of a block's bias for a query and a key that it can see."""
        row = query_index % self.query_count
        column = key_index - query_index + row + self.key_offset
        return row, column.clamp(0, self.key_count - 1)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Run the fastest backend that supports all of `call`."""
    if query.is_cpu and not torch.compiler.is_compiling():
        return attend_by_length(query, key, value, call)
    if not _has_fused_kernels(query, value):
        return attend_in_blocks(query, key, value, call)
    if call.bias is None and call.softcap is None:
        return attend_with_flash(query, key, value, call)
    # Flex attention has no dropout, and its block mask is built for self-attention.
    supports_flex = call.source is None and not call.dropout and query.shape[2] >= 16
    # It is quadratic in the batch unless it is compiled.
    if supports_flex and torch.compiler.is_dynamo_compiling():
        return attend_with_flex(query, key, value, call)
    return attend_in_blocks(query, key, value, call)


def _has_fused_kernels(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    head_size = query.shape[2]
    is_supported_size = head_size == value.shape[2] and head_size % 8 == 0 and head_size <= 256
    return is_supported_size and torch.cuda.get_device_capability(query.device)[0] >= 8


def attend_with_flash(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Run torch's variable-length FlashAttention, which has no bias or softcap."""
    query_bounds = call.queries.bounds
    key_bounds = call.keys.bounds
    shared = call.shared_prompts
    if shared is not None:
        query_bounds = shared.query_bounds
        key_bounds = shared.key_bounds
        # The kernel leaves the gradient of unused keys uninitialized, and the mask discards it.
        is_unused = ~shared.is_key_used[:, None, None]
        key = key.index_select(0, shared.key_indices).masked_fill(is_unused, 0)
        value = value.index_select(0, shared.key_indices).masked_fill(is_unused, 0)
    bounds = (query_bounds, key_bounds, call.queries.max_length, call.keys.max_length)
    left = -1 if call.window is None else call.window - 1
    right = 0 if call.is_causal else left

    if call.dropout:  # varlen_attn has no such parameter
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            *bounds,
            call.dropout,
            call.is_causal,
            False,
            scale=call.scale,
            window_size_left=left,
            window_size_right=right,
        )
        return outputs[0]
    # On some GPUs the default is cuDNN, whose results for empty segments are not documented.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = varlen_attn(
            query, key, value, *bounds, scale=call.scale, window_size=(left, right), enable_gqa=True
        )
    assert isinstance(output, Tensor)
    return output


def attend_with_flex(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Run self-attention with flex attention, which has no dropout."""
    key_starts, key_ends = _compute_key_ranges(call)
    is_visible = _make_visibility_test(call, key_starts, key_ends)
    shape = compute_block_shape(call)
    softcap = call.softcap
    bias = call.bias

    def mask_key(row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return is_visible(query_index, key_index)

    def modify_score(
        score: Tensor, row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor
    ) -> Tensor:
        if softcap is not None:
            score = torch.tanh(score / softcap) * softcap
        if bias is not None:
            bias_row, bias_column = shape.locate_bias(query_index, key_index)
            score = score + bias[0, head, bias_row, bias_column]
        return score

    # create_block_mask would test every pair of tokens. The blocks of a query are consecutive.
    token_count = len(query)
    first_queries = torch.arange(0, token_count, _FLEX_BLOCK_SIZE, device=query.device)
    last_queries = (first_queries + _FLEX_BLOCK_SIZE - 1).clamp(max=token_count - 1)
    last_keys = last_queries if call.is_causal else key_ends[last_queries] - 1
    first_blocks = key_starts[first_queries] // _FLEX_BLOCK_SIZE
    block_counts = last_keys // _FLEX_BLOCK_SIZE - first_blocks + 1
    blocks = (first_blocks[:, None] + first_queries // _FLEX_BLOCK_SIZE) % len(first_queries)
    block_mask = BlockMask.from_kv_blocks(
        block_counts.int()[None, None],
        blocks.int()[None, None],
        BLOCK_SIZE=_FLEX_BLOCK_SIZE,
        mask_mod=mask_key,
        seq_lengths=(token_count, token_count),
    )
    output = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=modify_score,
        block_mask=block_mask,
        scale=call.scale,
        enable_gqa=True,
    )
    return output[0].transpose(0, 1)


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Run masked attention on blocks of queries, each with the range of keys that it can see.

    This supports every device, dtype and argument. Time and memory are proportional to the token
    count times `max_length`.
    """
    key_starts, key_ends = _compute_key_ranges(call)
    if call.source is None:
        query_indices, key_indices, slots = _split_self_attention(call)
    else:
        query_indices, key_indices, slots = _split_cross_attention(call, key_starts)
    query_indices = query_indices.clamp(max=len(query) - 1)
    is_visible = _make_visibility_test(call, key_starts, key_ends)
    output = _attend_to_indices(query, key, value, call, query_indices, key_indices, is_visible)
    return output[slots]


def attend_by_length(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Run masked attention on a padded batch for each class of segments of similar lengths.

    This computes far fewer scores than `attend_in_blocks`. But its shapes depend on the lengths, so
    it would wait for a GPU, and cannot be compiled.
    """
    is_visible = _make_visibility_test(call, *_compute_key_ranges(call))
    query_lengths = call.queries.bounds.diff()
    key_lengths = call.keys.bounds.diff()
    classes = query_lengths.maximum(key_lengths).clamp(min=_MIN_CLASS_LENGTH).log2().ceil()
    has_queries = query_lengths > 0
    outputs = []
    output_indices = []
    for length_class in sorted(set(classes[has_queries].tolist())):
        segments = torch.nonzero(has_queries & (classes == length_class))
        query_offsets = torch.arange(int(query_lengths[segments].max()))
        key_offsets = torch.arange(max(int(key_lengths[segments].max()), 1))
        # A shorter segment is padded with copies of its last query.
        last_offsets = query_lengths[segments] - 1
        query_indices = call.queries.bounds[segments] + query_offsets.minimum(last_offsets)
        key_indices = call.keys.bounds[segments] + key_offsets
        class_call = call
        if call.bias is not None:
            bias_indices = compute_block_shape(call).locate_bias(
                query_offsets[:, None], key_offsets
            )
            class_call = call._replace(bias=call.bias[:, :, *bias_indices])
        output = _attend_to_indices(
            query, key, value, class_call, query_indices, key_indices, is_visible
        )
        slots = torch.nonzero((query_offsets <= last_offsets).flatten())[:, 0]
        outputs.append(output.index_select(0, slots))
        output_indices.append(query_indices.flatten()[slots])
    return torch.cat(outputs).index_select(0, torch.cat(output_indices).argsort())


def _attend_to_indices(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    call: AttentionCall,
    query_indices: Tensor,
    key_indices: Tensor,
    is_visible: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Return the output for each of `query_indices`, flattened. Both indices have a row a block."""
    mask = is_visible(query_indices[:, None, :, None], key_indices[:, None, None, :])
    has_no_keys = None
    if call.source is not None:
        # Softmax over no keys is undefined. The outputs of such queries are set to 0 below.
        has_no_keys = ~mask.any(3, keepdim=True)
        mask = mask | has_no_keys

    key_indices = key_indices.clamp(0, len(key) - 1)
    head_count = query.shape[1]
    query = _gather_blocks(query, query_indices, head_count)
    key = _gather_blocks(key, key_indices, head_count)
    value = _gather_blocks(value, key_indices, head_count)
    if call.bias is not None:
        mask = torch.where(mask, call.bias.to(query.dtype), -torch.inf)
    if call.softcap is None:
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, call.dropout, scale=call.scale
        )
    else:
        scores = query @ key.mT * (call.scale or query.shape[3] ** -0.5)
        scores = torch.tanh(scores / call.softcap) * call.softcap
        scores = scores.masked_fill(~mask, -torch.inf) if call.bias is None else scores + mask
        weights = functional.dropout(scores.softmax(3, dtype=torch.float32), call.dropout)
        output = weights.to(value.dtype) @ value

    if has_no_keys is not None:
        output = output.masked_fill(has_no_keys, 0)
    return output.transpose(1, 2).flatten(0, 1)


def compute_block_shape(call: AttentionCall) -> BlockShape:
    """Return the blocks for self-attention."""
    max_length = call.queries.max_length
    if call.window is not None and call.shared_prompts is None:
        max_length = min(max_length, call.window)
    # Smaller blocks compute fewer masked scores, but copy each key more often.
    query_count = _align_size(max_length // 2 + 1)
    key_offset = _align_size(max_length - 1)
    key_count = query_count + key_offset
    if not call.is_causal:
        key_count += key_offset
    row_width = call.queries.row_width
    if key_count >= row_width:  # no segment spans two rows
        return BlockShape(row_width, row_width, 0)
    return BlockShape(query_count, key_count, key_offset)


def _align_size(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _split_self_attention(call: AttentionCall) -> tuple[Tensor, Tensor, slice | Tensor]:
    """Return each block's query indices and key indices, and each query's slot in the blocks."""
    shape = compute_block_shape(call)
    token_count = call.queries.token_count
    device = call.queries.bounds.device
    starts = torch.arange(0, token_count, shape.query_count, device=device)[:, None]
    query_indices = starts + torch.arange(shape.query_count, device=device)
    key_indices = starts + torch.arange(shape.key_count, device=device) - shape.key_offset
    return query_indices, key_indices, slice(token_count)


def _split_cross_attention(
    call: AttentionCall, key_starts: Tensor
) -> tuple[Tensor, Tensor, slice | Tensor]:
    """Return the same as `_split_self_attention`.

    A few short targets can have many long sources. So a block is a fixed interval of the sum of a
    query's index and its first key's index, which limits both its queries and its keys.
    """
    query_count = call.queries.token_count
    key_count = call.keys.token_count
    device = key_starts.device
    queries = torch.arange(query_count, device=device)
    block_size = _align_size(call.keys.max_length // 2 + 1)
    block_width = _align_size(block_size + call.keys.max_length)
    if (query_count + key_count) * block_width >= query_count * key_count:
        return queries[None], torch.arange(key_count, device=device)[None], slice(query_count)
    sums = queries + key_starts
    block_starts = torch.arange(0, query_count + key_count, block_size, device=device)
    first_queries = torch.searchsorted(sums, block_starts).clamp(max=query_count - 1)
    query_indices = first_queries[:, None] + torch.arange(block_size, device=device)
    key_indices = key_starts[first_queries][:, None] + torch.arange(block_width, device=device)
    blocks = sums // block_size
    return query_indices, key_indices, blocks * block_size + queries - first_queries[blocks]


def _gather_blocks(states: Tensor, indices: Tensor, head_count: int) -> Tensor:
    """Return [blocks, head_count, tokens, head size]."""
    if states.shape[1] != head_count:  # the memory-efficient kernel has no grouped queries
        states = states.repeat_interleave(head_count // states.shape[1], 1)
    blocks = states.index_select(0, indices.flatten())
    return blocks.view(*indices.shape, *states.shape[1:]).transpose(1, 2)


def _compute_key_ranges(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Return, by query, the start and the end of its segment of keys."""
    segment_ids = compute_segment_ids(call.queries.bounds, call.queries.token_count)
    return call.keys.bounds[segment_ids], call.keys.bounds[segment_ids + 1]


def _make_visibility_test(
    call: AttentionCall, key_starts: Tensor, key_ends: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return an elementwise function of a query index and a key index, which may be any integer."""
    is_causal = call.is_causal
    window = call.window
    chosen_range = None
    if call.shared_prompts is not None:
        segment_ids = compute_segment_ids(call.queries.bounds, call.queries.token_count)
        shared = call.shared_prompts
        chosen_range = (shared.prompt_ends[segment_ids], shared.chosen_ends[segment_ids])

    def is_visible(query: Tensor, key: Tensor) -> Tensor:
        visible = (key >= key_starts[query]) & (key < key_ends[query])
        if is_causal:
            visible = visible & (key <= query)
        skipped_count: Tensor | int = 0
        if chosen_range is not None:
            # For a query in the rejected response, the chosen response does not exist.
            start = chosen_range[0][query]
            end = chosen_range[1][query]
            is_across = (query >= end) & (key < end)
            visible = visible & ~(is_across & (key >= start))
            if window is not None:
                skipped_count = torch.where(is_across, end - start, 0)
        if window is not None:
            visible = visible & ((query - key - skipped_count).abs() < window)
        return visible

    return is_visible
