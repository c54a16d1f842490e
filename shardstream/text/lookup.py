"""A tokenizer that splits text into words or pieces, and looks them up in a vocabulary."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.format.block import Column
from shardstream.text.splitters import Splitter, split_on_whitespace
from shardstream.text.tokenizer import PlainTokenizer
from shardstream.text.vocabulary import Namespace


class LookupTokenizer(PlainTokenizer):
    """Maps each word or piece to its id in a namespace.

    Args:
        namespace: The vocabulary. It is copied, and extended by EOS and the added tokens.
        splitter: Splits texts into tokens.
        method: Describes `splitter`. It is stored, so that an append detects a different one.
        name: The tokenizer's name, for messages.
        added_tokens: Tokens that are matched anywhere in a text.
        special_tokens: Special tokens besides those that have a role in `namespace`.
    """

    kind = "vocabulary"

    def __init__(
        self,
        namespace: Namespace,
        splitter: Splitter,
        method: str,
        name: str,
        added_tokens: Sequence[str] = (),
        special_tokens: Sequence[str] = (),
    ) -> None:
        self._namespace = Namespace(namespace.name, namespace, namespace.roles)
        eos_token = self._namespace.roles.setdefault("eos", "</s>")
        self._namespace.extend([eos_token, *added_tokens, *special_tokens])
        self.added_ids = {token: self._namespace.id(token) for token in added_tokens}
        self._special_tokens = [*self._namespace.roles.values(), *special_tokens]
        self._splitter = splitter
        self._method = method
        self.runs_user_code = method.startswith("function")
        # Key order matters: the hash of this JSON identifies the tokenizer in a dataset.
        stored = {
            "method": method,
            "roles": self._namespace.roles,
            "special": list(special_tokens),
            "tokens": list(self._namespace),
        }
        super().__init__(json.dumps(stored, ensure_ascii=False).encode(), name)

    @classmethod
    def from_stored(cls, data: bytes, name: str) -> Self:
        """Load a dataset's tokenizer for decoding. The splitter is not stored, so not restored."""
        stored = json.loads(data)
        namespace = Namespace(name, stored["tokens"], stored["roles"])
        return cls(namespace, split_on_whitespace, stored["method"], name, (), stored["special"])

    def _encode_plain(self, texts: pa.Array) -> Column:
        token_lists = self._splitter(texts)
        tokens, ids = self._lookup_table
        # A token that is not in the table gets the index of the unknown id.
        indices = pc.index_in(token_lists.flatten(), tokens).fill_null(len(tokens))
        return Column(ids[indices.to_numpy()], pc.list_value_length(token_lists).to_numpy())

    def encode_prefix(self, text: str, matched: frozenset[str] = frozenset()) -> list[int]:
        """Encode a prefix. A reserved token is one id, even in a character vocabulary."""
        reserved = []
        if self._method.startswith("character"):
            # Splitting into characters yields no longer token, so each of these was reserved.
            reserved = [token for token in self._namespace if len(token) > 1 and token in text]
        if not reserved:
            return super().encode_prefix(text, matched)
        pattern = "|".join(map(re.escape, sorted(reserved, key=len, reverse=True)))
        ids = []
        for part in re.split(f"({pattern})", text):
            if part in reserved:
                ids.append(self._namespace.get_first_id(part))
            elif part:
                ids += super().encode_prefix(part, matched)
        return ids

    @cached_property
    def _lookup_table(self) -> tuple[pa.Array, np.ndarray]:
        """The tokens that text can match, and their ids followed by the unknown id."""
        tokens = list(dict.fromkeys(self._namespace).keys() - set(self._special_tokens))
        ids = [*map(self._namespace.id, tokens), self.get_role_id("unk")]
        return pa.array(tokens, pa.string()), np.array(ids, np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        tokens = list(map(self._namespace.token, self._replace_out_of_range_ids(ids)))
        if self._method.startswith("character"):
            return "".join(tokens)
        if self._has_space_markers:
            return "".join(tokens).replace("▁", " ").strip()
        parts = []
        for token in tokens:
            # A BPE piece that continues a word ends in "@@". AllenNLP's @@UNKNOWN@@ is no piece.
            if token.endswith("@@") and not token.startswith("@@"):
                parts.append(token[:-2])
            else:
                parts.append(f"{token} ")
        return "".join(parts).removesuffix(" ")

    @cached_property
    def _has_space_markers(self) -> bool:
        """Whether these are SentencePiece pieces, judged by over 5% starting with its marker."""
        marked_count = sum(token.startswith("▁") for token in self._namespace)
        return 20 * marked_count > len(self._namespace)

    @property
    def size(self) -> int:
        return len(self._namespace)

    def list_tokens(self) -> Sequence[str]:
        return list(self._namespace)

    def get_role_id(self, role: str) -> int | None:
        token = self._namespace.roles.get(role)
        if token is None:
            return None
        return self._namespace.get_first_id(token)

    def get_token_id(self, token: str) -> int | None:
        if token not in self._namespace:
            return None
        return self._namespace.id(token)

    def get_special_tokens(self) -> Mapping[str, int]:
        return {token: self._namespace.get_first_id(token) for token in self._special_tokens}
