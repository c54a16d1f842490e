"""Padded rows for a padding-free batch.

The losses of TRL and sentence-transformers take a row for each text. They get such rows of ids,
which are cheap, while the model runs on the padding-free batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from shardstream.errors import OptionError
from shardstream.integrations.training.hooks import convert_calls
from shardstream.loader.items import move_to_device

BOUNDS_KEY = "cu_seq_lens_q"


@dataclass(frozen=True)
class PaddedView:
    """The padding-free inputs of a model, and the index in them of each token of padded rows.

    Attributes:
        inputs: The keyword arguments of the model.
        token_indices: In the shape (rows, width), indices into the padding-free row.
        mask: In the same shape, false for padding.
    """

    inputs: dict[str, Any]
    token_indices: torch.Tensor
    mask: torch.Tensor

    @classmethod
    def from_segments(cls, inputs: dict[str, Any], sample_count: int) -> Self:
        """Return the view with a row for each of the first `sample_count` segments."""
        bounds = inputs[BOUNDS_KEY][: sample_count + 1].long()
        return cls._from_ranges(inputs, bounds[:-1], bounds.diff())

    @classmethod
    def from_preferences(cls, inputs: dict[str, Any], pair_count: int) -> Self:
        """Return the view with all chosen rows, and then all rejected ones."""
        bounds = inputs[BOUNDS_KEY][: pair_count + 1].long()
        starts = bounds[:-1]
        prompt_lengths = inputs["prompt_ends"][:pair_count] - starts
        chosen_lengths = inputs["chosen_ends"][:pair_count] - starts - prompt_lengths
        lengths = torch.cat([prompt_lengths + chosen_lengths, bounds.diff() - chosen_lengths])
        view = cls._from_ranges(inputs, starts.repeat(2), lengths)
        # After its prompt, a rejected row skips the chosen response.
        columns = torch.arange(view.mask.shape[1], device=starts.device)
        is_response = view.mask[pair_count:] & (columns >= prompt_lengths[:, None])
        view.token_indices[pair_count:] += chosen_lengths[:, None] * is_response
        return view

    @classmethod
    def _from_ranges(
        cls, inputs: dict[str, Any], starts: torch.Tensor, lengths: torch.Tensor
    ) -> Self:
        columns = torch.arange(int(lengths.max()), device=starts.device)
        # Padding reads arbitrary tokens. One index for all of it would serialize the backward pass.
        token_indices = (starts[:, None] + columns) % inputs["input_ids"].shape[1]
        return cls(inputs, token_indices, columns < lengths[:, None])

    def move_to(self, device: torch.device) -> Self:
        """Return the view with its tensors on `device`."""
        inputs = move_to_device(self.inputs, device, non_blocking=False)
        return type(self)(inputs, self.token_indices.to(device), self.mask.to(device))

    def pad_row(self, row: torch.Tensor, pad_value: int) -> torch.Tensor:
        """Return the padded rows of `row`, which has the shape of the padding-free `input_ids`."""
        return row[0, self.token_indices].masked_fill(~self.mask, pad_value)

    def gather_vectors(self, vectors: torch.Tensor) -> torch.Tensor:
        """Return, in row-major order, the vector of each padded position. `vectors` is 2D."""
        return vectors.index_select(0, self.token_indices.flatten().to(vectors.device))


# Padded `input_ids`, each with the view that it was made from.
type ViewsByIds = Sequence[tuple[torch.Tensor, PaddedView]]


def find_view(views: ViewsByIds, ids: torch.Tensor) -> PaddedView | None:
    """Return the view that the padded `ids` were made from, if any."""
    for padded_ids, view in views:
        if padded_ids is ids:
            return view
    # A framework may have copied the tensor. Comparing values waits for the device, so it is last.
    for padded_ids, view in views:
        if torch.equal(padded_ids, ids.to(padded_ids.device)):
            return view
    return None


@contextmanager
def run_backbone_padding_free(backbone: Any, views: ViewsByIds) -> Iterator[None]:
    """Make a transformers base model compute padded rows from their padding-free inputs.

    Its head then gets the hidden states of padded rows.
    """
    pending_views: list[PaddedView] = []

    def convert_inputs(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        ids = arguments[0] if arguments else keywords["input_ids"]
        view = find_view(views, ids)
        if view is None:
            raise OptionError(
                "The loss changes the input_ids of a batch before it calls the model. Use padded "
                "batches for it: leave out padding_free."
            )
        pending_views.append(view)
        # Flags such as `output_router_logits` stay. Any tensor belongs to the padded rows.
        flags = {name: value for name, value in keywords.items() if isinstance(value, bool)}
        return (), flags | view.inputs

    def convert_output(output: Any) -> Any:
        view = pending_views.pop()
        hidden_states = view.gather_vectors(output.last_hidden_state[0])
        output.last_hidden_state = hidden_states.view(*view.mask.shape, -1)
        # A mixture of experts balances its load over the tokens of the padded rows.
        if getattr(output, "router_logits", None):
            output.router_logits = tuple(map(view.gather_vectors, output.router_logits))
        return output

    with convert_calls(backbone, convert_inputs, convert_output):
        yield
