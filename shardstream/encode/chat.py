"""Encoding of a block of conversations, which `ingest/chat/` has assembled."""

import numpy as np
import pyarrow as pa

from shardstream.encode.columns import take_rows
from shardstream.errors import InputError
from shardstream.format.block import (
    Block,
    Column,
    count_samples,
    get_first_one_key,
    get_lengths,
    take_samples,
)
from shardstream.format.schema import (
    CHOSEN,
    INPUT_IDS,
    LOSS_MASK,
    PREFERENCE_FIELDS,
    REJECTED,
    is_preference,
)
from shardstream.ingest.chat import MESSAGES
from shardstream.ingest.strings import column_to_strings, strings_to_column
from shardstream.ragged import Array
from shardstream.text.chat import ChatEncoder
from shardstream.text.joining import split_preference

# The key under which the manifest counts such conversations.
REJECTED_BY_TEMPLATE = "refused by the chat template"
# The key of a count: in an encoded block, for each sample; in a provenance record, for the write.
DROPPED_REASONING = "turns_with_dropped_reasoning"


def split_turns(chat: ChatEncoder | None, samples: Block) -> Block:
    """Return one sample for each learned turn if `chat` splits turns, and otherwise `samples`."""
    if not (chat and chat.split_turns):
        return samples
    prefixes = [chat.split(text) for text in column_to_strings(samples[MESSAGES]).to_pylist()]
    rows = np.arange(len(prefixes)).repeat(list(map(len, prefixes)))
    texts = pa.array([text for row_texts in prefixes for text in row_texts], pa.large_string())
    return take_rows(samples, rows) | {MESSAGES: strings_to_column(texts)}


def encode_chats(chat: ChatEncoder, samples: Block) -> Block:
    """Return `input_ids` and `loss_mask` or, for preferences, `prompt`, `chosen` and `rejected`.

    The result also has the column `DROPPED_REASONING`, which is not stored.
    """
    if not is_preference(samples):
        ids, mask, dropped_counts = chat.encode(column_to_strings(samples[MESSAGES]))
        return {INPUT_IDS: ids, LOSS_MASK: mask, DROPPED_REASONING: Column(dropped_counts)}
    chosen_ids, chosen_mask, chosen_counts = chat.encode(column_to_strings(samples[CHOSEN]))
    rejected_ids, rejected_mask, rejected_counts = chat.encode(column_to_strings(samples[REJECTED]))
    # The prompt ends no later than the first learned token of either conversation.
    mask_starts = get_lengths({CHOSEN: chosen_mask, REJECTED: rejected_mask})
    max_lengths = np.minimum(
        mask_starts[get_first_one_key(CHOSEN)], mask_starts[get_first_one_key(REJECTED)]
    )
    columns = split_preference(chosen_ids, rejected_ids, max_lengths)
    encoded = dict(zip(PREFERENCE_FIELDS, columns, strict=True))
    return encoded | {DROPPED_REASONING: Column(chosen_counts + rejected_counts)}


def find_rejected_chats(chat: ChatEncoder, samples: Block) -> Array:
    """Return for which of `samples` the template raises an error."""
    is_rejected = np.zeros(count_samples(samples), bool)
    for row in range(len(is_rejected)):
        try:
            encode_chats(chat, take_samples(samples, np.array([row])))
        except InputError:
            is_rejected[row] = True
    return is_rejected
