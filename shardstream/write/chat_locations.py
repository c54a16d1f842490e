"""Finds the file and the line of a conversation that a chat template rejected.

Conversations are rendered in tasks that have no locations. Reading the input again after a failure
costs a successful write nothing.
"""

from collections.abc import Iterable
from contextlib import suppress

from shardstream.errors import ShardstreamError
from shardstream.format.schema import CHOSEN, REJECTED
from shardstream.ingest.chat import MESSAGES
from shardstream.ingest.corpus import Corpus
from shardstream.ingest.rows import Records
from shardstream.ingest.unused_keys import format_ignore_option
from shardstream.text.chat import ChatEncoder, RejectedChatError
from shardstream.text.chat_template import REMOVE_REASONING


def locate_chat_error(
    error: RejectedChatError, corpora: Iterable[Corpus], chat: ChatEncoder
) -> RejectedChatError:
    """Return `error` with the location of its record and the keys of its reasoning, if known."""
    # An error in this pass must not replace the template's.
    with suppress(ShardstreamError):
        for corpus in corpora:
            if not corpus.has_chats:
                continue
            stats = corpus.create_stats()
            location = _find_location(corpus.reread_records(stats), chat, error.conversation)
            if not location:
                continue
            remedy = error.remedy
            if stats.reasoning_keys:
                option = format_ignore_option(*sorted(stats.reasoning_keys))
                remedy = remedy.replace(REMOVE_REASONING, f"pass {option}")
            return error.with_remedy(remedy).with_location(location)
    return error


def _find_location(runs: Iterable[Records], chat: ChatEncoder, conversation: str) -> str:
    for records in runs:
        for name in records.columns.keys() & {MESSAGES, CHOSEN, REJECTED}:
            for row, text in enumerate(records.columns[name].to_pylist()):
                if conversation in chat.split(text):
                    return records.locations(row)
    return ""
