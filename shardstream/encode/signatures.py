"""The MinHash signature of each sample's text, for `Filters.near_duplicates`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
lazy from rensa import RMinHash  # type: ignore[import-untyped]

from shardstream.encode.chat_texts import iter_message_texts
from shardstream.encode.words import iter_chunks, split_words
from shardstream.errors import InputError, OptionError
from shardstream.format.block import Block
from shardstream.format.schema import INPUT_IDS, PREFERENCE_FIELDS, TARGET, Field, is_negative
from shardstream.ingest.chat import ASSISTANT, SYSTEM, USER, Conversation
from shardstream.ingest.formats.datasets import to_arrow_array
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets
from shardstream.text.chat import ChatEncoder
from shardstream.text.tokenizer import Tokenizer

SIGNATURE_SLOTS = 128
_SHINGLE_WORDS = 3
_SEED = 0
# Words that no template writes, to locate the messages in a rendered conversation.
_PROBES = {SYSTEM: "qxsystem", USER: "qxuser", ASSISTANT: "qxassistant"}


class _SampleText(NamedTuple):
    """What is compared of a sample. Texts match only if they have the same salt."""

    texts: Sequence[str]
    salts: Sequence[int]


class SignatureEncoder:
    """Computes signatures from input samples or, in an append, from stored ones.

    A system message is often long and the same in all samples, which would make them all similar.
    It is therefore a salt: two chats are compared only if it is equal. Likewise, unrelated queries
    often share a long list of negatives, so the positives are the salt of such a list.

    Args:
        sides: The fields to compare, which are strings or tokens.
        tokenizers: The tokenizer of each field that has one. Without one, each id is a word.
        chat: The encoder of conversations, if the samples are chats.
    """

    def __init__(
        self, sides: Sequence[Field], tokenizers: Mapping[str, Tokenizer], chat: ChatEncoder | None
    ) -> None:
        if not sides:
            raise OptionError("Near-duplicates are found by text or tokens. The samples have none.")
        # An append may list the fields in another order than the dataset does.
        self._sides = sorted(sides, key=lambda side: side.name)
        self._tokenizers = tokenizers
        self._chat = chat
        indices_by_name = {side.name: index for index, side in enumerate(self._sides)}
        self._positive_index = indices_by_name.get(TARGET)
        self._negative_list_indices = [
            indices_by_name[side.name] for side in sides if side.is_list and is_negative(side.name)
        ]

    def encode(self, samples: Block) -> Array:
        """Return `SIGNATURE_SLOTS` uint16 values for each sample, all 0 if it has no words."""
        columns = [
            to_arrow_array(side, samples[side.name].flatten()).to_pylist() for side in self._sides
        ]
        rows = zip(*columns, strict=True)
        if self._chat and self._sides[0].kind == "string":
            sample_texts = [self._parse_chats(row) for row in rows]
        elif self._chat:
            sample_texts = [self._decode_chat(row) for row in rows]
        else:
            for index, side in enumerate(self._sides):
                if side.kind == "tokens":
                    columns[index] = self._decode_side(side, columns[index])
                if side.is_list:
                    lists = samples[side.name].group_values(columns[index])
                    columns[index] = ["\n".join(texts) for texts in lists]
            rows = zip(*columns, strict=True)
            sample_texts = [_SampleText(row, self._make_side_salts(row)) for row in rows]

        signatures = np.zeros((len(sample_texts), SIGNATURE_SLOTS), np.uint16)
        character_counts = (sum(map(len, sample.texts)) for sample in sample_texts)
        for start, stop in iter_chunks(np.fromiter(character_counts, np.int64)):
            signatures[start:stop] = _compute_signatures(sample_texts[start:stop])
        return signatures

    def _make_side_salts(self, texts: Sequence[str]) -> Sequence[int]:
        """Return a salt for each side. That of a list of negatives depends on the positives."""
        if not self._negative_list_indices or self._positive_index is None:
            return range(len(texts))
        salts = list(range(len(texts)))
        positives = texts[self._positive_index].encode()
        for index in self._negative_list_indices:
            salts[index] = xxhash.xxh3_64_intdigest(positives, seed=index)
        return salts

    def _decode_side(self, side: Field, rows: Sequence[list[int]]) -> list[str]:
        tokenizer = self._tokenizers.get(side.name)
        if not tokenizer:
            return [" ".join(map(str, ids)) for ids in rows]
        # An unknown token is kept: texts that differ in nothing else are stored alike.
        special_ids = set(tokenizer.get_special_tokens().values()) - {side.unk_id}
        return [tokenizer.decode([i for i in ids if i not in special_ids]) for ids in rows]

    def _parse_chats(self, conversations: Sequence[str]) -> _SampleText:
        texts = []
        salts = []
        for index, conversation in enumerate(conversations):
            messages = list(iter_message_texts(conversation))
            system_text = "\n".join(text for role, text in messages if role == SYSTEM)
            other_texts = [text for role, text in messages if role != SYSTEM]
            texts += other_texts
            salts += [self._make_salt(system_text, index, len(other_texts))] * len(other_texts)
        return _SampleText(texts, salts)

    def _decode_chat(self, rows: Sequence[list[int]]) -> _SampleText:
        """Return the text of a rendered conversation, or of the fields of a preference."""
        tokenizer = self._tokenizers[self._sides[0].name]
        system_text = ""
        texts = []
        turn_count = 0
        for side, ids in zip(self._sides, rows, strict=True):
            text = tokenizer.decode(ids)
            is_first_turn = side.name in (INPUT_IDS, PREFERENCE_FIELDS[0])
            if is_first_turn and self._system_end and self._system_end in text:
                system_text, _, text = text.partition(self._system_end)
            for token_id in self._special_tokens_by_id.keys() & ids:
                turn_count += ids.count(token_id)
                text = text.replace(self._special_tokens_by_id[token_id], "\n")
            texts.append(text)
        salts = [self._make_salt(system_text, index, turn_count) for index in range(len(texts))]
        return _SampleText(texts, salts)

    def _make_salt(self, system_text: str, field_index: int, turn_count: int) -> int:
        # With `split_turns`, each sample of a chat contains the one before it, and is no duplicate.
        if not (self._chat and self._chat.split_turns):
            turn_count = 0
        return xxhash.xxh3_64_intdigest(f"{field_index} {turn_count} {system_text}".encode())

    @cached_property
    def _special_tokens_by_id(self) -> dict[int, str]:
        special_tokens = self._tokenizers[self._sides[0].name].get_special_tokens()
        return {token_id: token for token, token_id in special_tokens.items()}

    @cached_property
    def _system_end(self) -> str:
        """What the template writes between the system message and the user's, if it has both."""
        assert self._chat
        messages = [{"role": role, "content": text} for role, text in _PROBES.items()]
        try:
            ids, _, _ = self._chat.encode(pa.array([Conversation(messages).serialize().decode()]))
        except InputError:
            return ""
        text = self._tokenizers[self._sides[0].name].decode(ids.values.tolist())
        return text.partition(_PROBES[SYSTEM])[2].partition(_PROBES[USER])[0]


def _compute_signatures(samples: Sequence[_SampleText]) -> Array:
    words = split_words([text for sample in samples for text in sample.texts])
    starts, stops = words.find_ngrams(_SHINGLE_WORDS)
    # A text that is too short for a shingle is one shingle.
    shingle_counts = np.bincount(words.text_indices[starts], minlength=len(words.texts))
    short_texts = np.flatnonzero((shingle_counts == 0) & (words.text_weights > 0))
    positions = starts.searchsorted(words.bounds[short_texts])
    starts = np.insert(starts, positions, words.bounds[short_texts])
    stops = np.insert(stops, positions, words.bounds[short_texts + 1])
    shingle_counts[short_texts] = 1

    salts = np.fromiter(chain.from_iterable(sample.salts for sample in samples), np.uint64)
    shingles = hash_integers(words.hash_ranges(starts, stops), salts.repeat(shingle_counts))
    text_bounds = compute_offsets([len(sample.texts) for sample in samples])
    shingle_bounds = compute_offsets(shingle_counts)[text_bounds]
    digests = RMinHash.digest_matrix_from_flat_token_hashes(
        shingles, shingle_bounds.astype(np.uint64), SIGNATURE_SLOTS, _SEED
    )
    slots = np.fromiter(chain.from_iterable(digests.to_rows()), np.uint32)
    # 16 bits of a slot suffice to tell whether two are equal. The product mixes all 32 into them.
    signatures = (slots * np.uint32(0x9E3779B1) >> np.uint32(16)).reshape(-1, SIGNATURE_SLOTS)
    signatures[np.diff(shingle_bounds) == 0] = 0
    return signatures
