"""Finds the sentences that a `Context` may put before each sample."""

import numpy as np
import xxhash

from shardstream.errors import OptionError
from shardstream.ragged import Array, downcast_unsigned
from shardstream.read.groups import hash_values
from shardstream.read.holdout import Documents, Member, list_write_ends
from shardstream.sources.context import Context
from shardstream.sources.view import View

# The results of `hash_values` that mean that a sample has no document.
_EMPTY_STRING_HASH = np.uint64(xxhash.xxh3_64_intdigest(b""))
_NAN_BITS = np.float64(np.nan).view(np.uint64)


def attach_context(member: Member, context: Context) -> Member:
    """Return `member` with `context`, which applies after all selections and renamings."""
    view = member.view
    name = view.directory.name
    if member.documents:
        raise OptionError(f"Two nested Sources give {name} a context. Give it in one of them.")
    field = view.schema.get(context.by)
    if not field or field in view.schema.sequence_fields:
        raise OptionError(
            f"Context needs by={context.by!r} as a number or a string, and {name} holds "
            f"{view.schema.describe()}. Name one of those, or add the document ids with add_fields."
        )
    manifest = getattr(view.stored, "manifest", None)
    if not manifest:
        raise OptionError(
            f"Context needs the write order of {name}, which a list of its shards does not have. "
            "Name the dataset, not its shards."
        )
    if any(write.get("shuffled") for write in manifest.provenance):
        raise OptionError(
            f"Context needs each document's sentences in order, and {name} was shuffled when it "
            "was written. Write it again without shuffling."
        )
    return member._replace(documents=Documents(context, view, field))


def count_previous_sentences(member: Member, view: View) -> Array:
    """Return how many sentences of context each sample of `view`, a subset of `member`, has.

    They are the samples just before it in `view`. A sample that `view` lacks ends the context, so
    a held-out sentence is never read, and no context skips a sentence.
    """
    documents = member.documents
    if not documents:
        return np.zeros(view.blocks["samples"].sum(), np.uint8)
    is_selected = view.get_selection()
    indices = np.flatnonzero(is_selected)
    hashes = hash_values(documents.view, documents.field, is_selected)
    has_document = (hashes != _EMPTY_STRING_HASH) & (hashes != _NAN_BITS)
    continues_document = np.zeros(len(indices), bool)
    continues_document[1:] = (hashes[1:] == hashes[:-1]) & has_document[1:]
    is_start = has_document & ~continues_document
    _check_consecutive(view, documents.context, indices[is_start], hashes[is_start])

    follows_gap = np.diff(indices, prepend=-1) > 1
    if (continues_document & follows_gap).any():
        _check_held_out_by_document(member, documents.context)
    rows = np.arange(len(indices))
    run_starts = np.maximum.accumulate(np.where(continues_document & ~follows_gap, 0, rows))
    return downcast_unsigned(np.minimum(rows - run_starts, documents.context.previous))


def _check_consecutive(view: View, context: Context, start_indices: Array, hashes: Array) -> None:
    """Raise if a write starts one document twice. An append may reuse an earlier write's ids."""
    write_indices = np.searchsorted(list_write_ends(view), start_indices, "right")
    # The sort is stable, so the starts of one document stay in write order.
    order = np.argsort(hashes, kind="stable")
    is_repeat = (np.diff(hashes[order]) == 0) & (np.diff(write_indices[order]) == 0)
    if is_repeat.any():
        position = int(is_repeat.argmax())
        first, second = start_indices[order[position : position + 2]].tolist()
        raise OptionError(
            f"Context needs each document's sentences to be consecutive, but samples {first:,} and "
            f"{second:,} of {view.directory.name} have the same {context.by!r}, with other "
            "documents between them. Write the data in document order, without shuffling, and "
            "give each document its own id."
        )


def _check_held_out_by_document(member: Member, context: Context) -> None:
    for split in member.splits:
        if split.is_held_out and split.by != context.by:
            raise OptionError(
                f"{split.describe()} holds out parts of the documents of "
                f"{member.view.directory.name}, so the held-out samples would lack their context. "
                f"Split with by={context.by!r}."
            )
