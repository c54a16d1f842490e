"""Index arithmetic on the segments of a padding-free batch.

No shape depends on tensor values, and nothing reads a GPU tensor, so all of it compiles into one
graph. Token indices count through all rows of a batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardstream.errors import OptionError


# These are named tuples because FSDP and Accelerate move the tensors of a tuple between devices.
class Segments(NamedTuple):
    """One side of a batch. Segment `i` has the tokens `bounds[i]:bounds[i + 1]`."""

    bounds: Tensor
    max_length: int
    row_count: int
    row_width: int

    @property
    def token_count(self) -> int:
        return self.row_count * self.row_width


class SharedPrompts(NamedTuple):
    """Segments of prompt + chosen + rejected, and their form for a variable-length kernel.

    There, the queries are split into (prompt + chosen) and (rejected), and the keys are gathered
    into (prompt + chosen) and (prompt + rejected). The kernel aligns its causal mask with the last
    key, so each response sees the prompt and itself.
    """

    prompt_ends: Tensor  # by segment
    chosen_ends: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    key_indices: Tensor  # twice the token count, which is the most that can be needed
    is_key_used: Tensor


class AttentionPlan(NamedTuple):
    """What the attention layers of one encoder or decoder need to know about a batch."""

    segments: Segments
    source: Segments | None = None  # the keys of cross-attention
    shared_prompts: SharedPrompts | None = None


def make_segments(bounds: Tensor, max_length: int, row_count: int, row_width: int) -> Segments:
    """Return the segments. In eager mode on the CPU, `max_length` is that of this batch."""
    if bounds.device.type == "cpu" and not torch.compiler.is_compiling():
        # Reading the bounds costs nothing here, and attention time is proportional to max_length.
        max_length = int(bounds.diff().max())
        if bounds[-1] != row_count * row_width:
            raise OptionError(
                f"cu_seq_lens_q must end at the number of tokens, {row_count * row_width:,}, got "
                f"{int(bounds[-1]):,}. Pass the batch without slicing or padding it."
            )
    return Segments(bounds, max_length, row_count, row_width)


def compute_segment_ids(bounds: Tensor, token_count: int) -> Tensor:
    """Return the segment of each token."""
    indices = torch.arange(token_count, device=bounds.device, dtype=bounds.dtype)
    return torch.searchsorted(bounds, indices, right=True) - 1


def compute_positions(bounds: Tensor, token_count: int) -> Tensor:
    """Return the index of each token in its segment."""
    starts = bounds[compute_segment_ids(bounds, token_count)]
    return torch.arange(token_count, device=bounds.device) - starts


def count_in_segments(is_counted: Tensor, bounds: Tensor) -> Tensor:
    """Return, by token, the cumulative sum of the flat mask `is_counted` within its segment."""
    totals = functional.pad(is_counted.cumsum(0), (1, 0))
    starts = bounds[compute_segment_ids(bounds, len(is_counted))]
    return totals[1:] - totals[starts]


def pad_segments(values: Tensor, bounds: Tensor, width: int, fill_value: int) -> Tensor:
    """Return the first `width` of the flat `values` of each segment, as one row each."""
    indices = bounds[:-1, None] + torch.arange(width, device=bounds.device)
    rows = values[indices.clamp(max=len(values) - 1)]
    return rows.masked_fill(indices >= bounds[1:, None], fill_value)


def split_shared_prompts(
    segments: Segments, prompt_ends: Tensor, chosen_ends: Tensor
) -> SharedPrompts:
    starts = segments.bounds[:-1]
    ends = segments.bounds[1:]
    prompt_lengths = prompt_ends - starts
    query_bounds = functional.pad(torch.stack([chosen_ends, ends], 1).flatten(), (1, 0))
    key_lengths = torch.stack([chosen_ends - starts, prompt_lengths + ends - chosen_ends], 1)
    key_bounds = functional.pad(key_lengths.flatten().cumsum(0), (1, 0)).int()

    key_count = 2 * segments.token_count
    slots = torch.arange(key_count, device=starts.device)
    halves = compute_segment_ids(key_bounds, key_count).clamp(max=len(key_bounds) - 2)
    samples = halves // 2
    offsets = slots - key_bounds[halves]
    is_rejected = (halves % 2 == 1) & (offsets >= prompt_lengths[samples])
    skipped_counts = torch.where(is_rejected, (chosen_ends - prompt_ends)[samples], 0)
    is_used = slots < key_bounds[-1]
    # Unused slots get distinct indices, so that their gradients do not contend for one address.
    key_indices = torch.where(is_used, starts[samples] + offsets + skipped_counts, slots // 2)
    return SharedPrompts(prompt_ends, chosen_ends, query_bounds, key_bounds, key_indices, is_used)


def pool_segments(
    states: Tensor, bounds: Tensor, sample_count: int, mode: str, is_pooled: Tensor | None = None
) -> Tensor:
    """Reduce `states` of [tokens, hidden] to one vector for each of the first segments.

    `mode` is a pooling mode of sentence-transformers, and `is_pooled` a mask of the tokens to use.
    An empty segment gives ones, which stay finite when they are normalized.
    """
    token_count = len(states)
    starts = bounds[:sample_count].long()
    is_empty = starts == bounds[1 : sample_count + 1]
    # One more row collects the padding and the masked tokens.
    rows = compute_segment_ids(bounds, token_count).clamp(max=sample_count)
    if is_pooled is not None:
        rows = torch.where(is_pooled, rows, sample_count)

    if mode in ("cls", "lasttoken"):
        tokens = torch.arange(token_count, device=states.device)
        reduction = "amin" if mode == "cls" else "amax"
        indices = functional.pad(starts, (0, 1))
        indices = indices.scatter_reduce(0, rows, tokens, reduction, include_self=False)
        pooled = states[indices.clamp(max=token_count - 1)]
    elif mode == "max":
        pooled = states.new_full((sample_count + 1, states.shape[1]), -torch.inf)
        pooled = pooled.scatter_reduce(0, rows[:, None].expand_as(states), states, "amax")
    elif mode in ("mean", "mean_sqrt_len_tokens", "weightedmean"):
        dtype = torch.promote_types(states.dtype, torch.float32)
        weights = states.new_ones((token_count, 1), dtype=dtype)
        if mode == "weightedmean":
            weights = weights + compute_positions(bounds, token_count)[:, None]
        totals = _sum_rows(weights, rows, sample_count + 1).clamp(min=1e-9)
        if mode == "mean_sqrt_len_tokens":
            totals = totals.sqrt()
        pooled = (_sum_rows(states * weights, rows, sample_count + 1) / totals).to(states.dtype)
    else:
        raise OptionError(f"Padding-free batches do not support pooling_mode={mode!r}.")
    return pooled[:sample_count].masked_fill(is_empty[:, None], 1.0)


def _sum_rows(values: Tensor, rows: Tensor, row_count: int) -> Tensor:
    # Unlike index_add, this is deterministic on a GPU in eager mode.
    sums = values.new_zeros((row_count, values.shape[1]))
    return sums.index_put((rows,), values, accumulate=True)
