"""Opens a `Source` for the code that copies its samples in write order."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardstream.errors import OptionError
from shardstream.read.fields import StoredTokenizers, unify_tokenizer_keys
from shardstream.read.order_policy import OrderPolicy
from shardstream.read.views import iterate_locations, resolve_members
from shardstream.sources.concat import ConcatSource, check_same_fields
from shardstream.sources.view import View
from shardstream.storage.locations import open_datasets
from shardstream.storage.retries import Retries


def open_source(
    source: Any, storage_options: Mapping[str, Any] | None = None, retries: Retries | None = None
) -> ConcatSource:
    """Return the samples that `source` selects. It is a location, a `Source`, or a list of those.

    Raises:
        OptionError: The datasets have different fields, or a `ShardDataset` would reject `source`.
    """
    locations = list(iterate_locations(source))
    datasets = [
        [View.from_shards(shards) for shards in stored_datasets]
        for stored_datasets in open_datasets(locations, storage_options, None, retries)
    ]
    return select_samples(source, datasets)


def select_samples(
    source: Any, datasets: Sequence[list[View]], ignores_context: bool = False
) -> ConcatSource:
    """Like `open_source`, given the opened `datasets` of each of `iterate_locations(source)`.

    With `ignores_context`, a `Source` with a context gives its stored samples and does not raise.
    """
    tokenizers = StoredTokenizers([view for views in datasets for view in views])
    policy = OrderPolicy()
    members = resolve_members(source, iter(datasets), tokenizers, policy)
    if not ignores_context and any(member.documents for member in members):
        raise OptionError(
            "A context is added when batches are made, so it cannot be written or exported. Omit "
            "it here, and keep the document field."
        )
    error_message = policy.find_error({"": members}, tokenizers, None)
    if error_message:
        raise OptionError(error_message)
    selected_views = unify_tokenizer_keys([member.view for member in members], tokenizers)
    check_same_fields(selected_views)
    return ConcatSource([selected_views])
