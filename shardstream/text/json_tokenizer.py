"""Runs a `tokenizer.json` with version 0.x or 1.x of the tokenizers library."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from shardstream.errors import InputError
from shardstream.format.block import Column
from shardstream.format.schema import TemplateItem
from shardstream.text.byte_level import ByteLevelEncoder, is_byte_level
from shardstream.text.json_words import create_word_cache
from shardstream.text.specs import (
    disable_dropout,
    disable_tokens,
    extract_subword_model,
    make_tokens_plain,
    parse_spec,
)
from shardstream.text.tokenizer import SubwordModel, Tokenizer, rows_to_column

# The tokens to try for a role that the tokenizer's configuration does not assign.
_DEFAULT_ROLE_TOKENS = {
    "pad": ("<pad>", "[PAD]", "<PAD>", "<|pad|>", "<|padding|>"),
    "bos": (),
    "eos": ("</s>", "<eos>", "[EOS]", "<EOS>", "<|endoftext|>", "<|end_of_text|>"),
    "unk": ("<unk>", "[UNK]", "<UNK>"),
}
# The library's `Encoding` objects are large, so this bounds the memory of one call.
_TEXTS_PER_CALL = 2048


def use_one_thread() -> None:
    """Limit tokenizers 1.x to one thread. Version 0.x reads TOKENIZERS_PARALLELISM instead."""
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)


class Engine:
    """Wraps the calls that differ between tokenizers 0.x and 1.x.

    It ignores saved padding, truncation and dropout.

    Args:
        source: The text of a `tokenizer.json`, or a `tokenizers.Tokenizer` without dropout that
            nothing else uses.
        name: The tokenizer's name, for messages.
    """

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        # In version 0.x, matching special tokens is a setting of the backend, not of a call.
        self._lock = threading.Lock()
        try:
            backend = source
            if isinstance(source, str):
                backend = tokenizers.Tokenizer.from_str(disable_dropout(source))
            self.is_version_1 = hasattr(backend, "compile")
            if self.is_version_1:
                backend.padding = None
                backend.truncation = None
                backend = backend.compile()
            else:
                backend.no_padding()
                backend.no_truncation()
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"{name} does not load as a tokenizer.json: {error}.") from error
        self.backend = backend

    def encode(self, texts: Sequence[str], matches_special_tokens: bool = False) -> Column:
        """Return the ids of `texts`, without those of a template."""
        columns = []
        # One call even for no texts, since `Column.join` needs a column.
        for start in range(0, len(texts) or 1, _TEXTS_PER_CALL):
            batch = texts[start : start + _TEXTS_PER_CALL]
            encodings = self.run_batch(batch, matches_special_tokens)
            columns.append(rows_to_column([encoding.ids for encoding in encodings]))
        return Column.join(columns)

    def run_batch(
        self, texts: Sequence[str], matches_special_tokens: bool, needs_offsets: bool = False
    ) -> Any:
        """Return the library's `Encoding` of each text. Only version 0.x computes offsets."""
        # Despite its name, this encodes the text of a special token as ordinary text.
        encode_special_tokens = not matches_special_tokens
        try:
            if self.is_version_1:
                return self.backend.encode_batch(
                    texts, add_special_tokens=False, encode_special_tokens=encode_special_tokens
                )
            with self._lock:
                self.backend.encode_special_tokens = encode_special_tokens
                if needs_offsets:
                    return self.backend.encode_batch(texts, add_special_tokens=False)
                return self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"{self._name} cannot encode the text: {error}") from error

    def get_special_tokens(self) -> dict[str, int]:
        token_by_id = self._get_added_tokens()
        return {token.content: token_id for token_id, token in token_by_id.items() if token.special}

    def list_added_tokens(self) -> list[str]:
        return [token.content for token in self._get_added_tokens().values()]

    def _get_added_tokens(self) -> Any:
        if self.is_version_1:
            return self.backend.added_tokens
        return self.backend.get_added_tokens_decoder()

    def infer_template(self, text: str, placeholders: str) -> tuple[TemplateItem, ...]:
        """Return the template for one text ("A") or a pair ("AB"), as `placeholders` selects.

        It is inferred by encoding `text` with and without special tokens.
        """
        texts = (text,) * len(placeholders)
        # Version 1.x takes a pair as one tuple.
        if self.is_version_1 and len(texts) > 1:
            encoding = self.backend.encode(texts)
        else:
            encoding = self.backend.encode(*texts)
        ids = encoding.ids
        type_ids = encoding.type_ids
        text_ids = self.encode([text]).values.tolist()
        items: list[TemplateItem] = []
        remaining_placeholders = list(placeholders)
        index = 0
        while index < len(ids):
            if remaining_placeholders and ids[index : index + len(text_ids)] == text_ids:
                items.append((remaining_placeholders.pop(0), type_ids[index]))
                index += len(text_ids)
            else:
                items.append((ids[index], type_ids[index]))
                index += 1
        return tuple(items)


class _TextEncoder:
    """Encodes texts in which only the special tokens in `matched` are recognized."""

    def __init__(self, tokenizer: JsonTokenizer, matched: frozenset[str]) -> None:
        self._tokenizer = tokenizer
        self._matched = matched
        spec = self._build_spec()
        # Matching tokens needs an edited spec. Otherwise the loaded engine can be shared.
        if matched:
            self._engine = Engine(json.dumps(spec), tokenizer.name)
        else:
            self._engine = tokenizer.engine
        unknown_ids = (
            tokenizer.get_role_id("unk"),
            tokenizer.get_token_id(spec["model"].get("unk_token") or ""),
        )
        # The special tokens that must never result from text.
        self._control_ids = {
            token: token_id
            for token, token_id in tokenizer.get_special_tokens().items()
            if token not in matched and token_id not in unknown_ids
        }
        self._byte_level_encoder = None
        self._word_cache = None
        if is_byte_level(spec):
            self._byte_level_encoder = ByteLevelEncoder(
                spec, self._engine.encode, tokenizer.name, matches_special_tokens=False
            )
        else:
            self._word_cache = create_word_cache(
                self._encode_uncached, spec, tokenizer.get_token_id
            )

    def encode(self, texts: pa.Array) -> Column:
        if self._byte_level_encoder:
            column = self._byte_level_encoder.encode(texts)
            return self._replace_control_ids(column, lambda row: texts[row].as_py())
        if self._word_cache:
            return self._word_cache.encode(texts)
        return self._encode_uncached(texts.to_pylist())

    def _encode_uncached(self, texts: list[str]) -> Column:
        return self._replace_control_ids(self._engine.encode(texts), texts.__getitem__)

    def _replace_control_ids(self, column: Column, get_text: Callable[[int], str]) -> Column:
        """Encode again each row of `column` in which the model produced a control token."""
        control_indices = np.flatnonzero(np.isin(column.values, list(self._control_ids.values())))
        if not len(control_indices):
            return column
        rows = np.unique(np.searchsorted(column.bounds, control_indices, "right") - 1)
        row_ids = self._engine_without_controls.encode([get_text(row) for row in rows.tolist()])
        return column.replace(rows, row_ids)

    def _build_spec(self) -> dict[str, Any]:
        spec = parse_spec(self._tokenizer.data, self._tokenizer.name)
        return make_tokens_plain(spec, self._matched)

    @cached_property
    def _engine_without_controls(self) -> Engine:
        # Unigram and word-level models contain control tokens as ordinary pieces, and match them
        # in text regardless of `encode_special_tokens`.
        spec = disable_tokens(self._build_spec(), self._control_ids)
        return Engine(json.dumps(spec), self._tokenizer.name)


class JsonTokenizer(Tokenizer):
    """A tokenizer that a `tokenizer.json` defines.

    Args:
        data: The file's original bytes. A file that tokenizers 1.x saves does not load in 0.x.
        name: The tokenizer's name, for messages.
        roles: The token for each of `ROLES` that the tokenizer's configuration assigns.
    """

    kind = "tokenizer.json"

    def __init__(self, data: bytes, name: str, roles: Mapping[str, str] | None = None) -> None:
        super().__init__(data, name)
        self._roles = roles or {}

    @cached_property
    def pair_template(self) -> tuple[TemplateItem, ...]:  # type: ignore[override]
        return self.engine.infer_template(self._probe_text, "AB")

    def get_affixes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        items = [item for item, _ in self.engine.infer_template(self._probe_text, "A")]
        text_index = items.index("A")
        prefix = tuple(map(int, items[:text_index]))
        suffix = tuple(map(int, items[text_index + 1 :]))
        return prefix, suffix

    def encode(self, texts: pa.Array, matched: frozenset[str] = frozenset()) -> Column:
        if matched not in self._encoders:
            self._encoders[matched] = _TextEncoder(self, matched)
        return self._encoders[matched].encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.engine.backend.decode(ids, skip_special_tokens=False))

    @cached_property
    def size(self) -> int:
        spec = parse_spec(self.data, self.name)
        vocabulary = spec["model"]["vocab"]
        if isinstance(vocabulary, dict):
            max_id = max(vocabulary.values(), default=0)
        else:
            # A Unigram model lists its pieces in the order of their ids.
            max_id = len(vocabulary) - 1
        added_ids = [token["id"] for token in spec.get("added_tokens") or ()]
        return 1 + int(max([max_id, *added_ids]))

    def list_tokens(self) -> Sequence[str | None]:
        return list(map(self.engine.backend.id_to_token, range(self.size)))

    def get_subword_model(self) -> SubwordModel | None:
        return extract_subword_model(parse_spec(self.data, self.name))

    def get_role_id(self, role: str) -> int | None:
        if role in self._roles:
            return self.get_token_id(self._roles[role])
        for token in _DEFAULT_ROLE_TOKENS[role]:
            token_id = self.get_token_id(token)
            if token_id is not None:
                return token_id
        return None

    def get_special_tokens(self) -> Mapping[str, int]:
        return self._special_tokens

    def get_token_id(self, token: str) -> int | None:
        token_id: int | None = self.engine.backend.token_to_id(token)
        return token_id

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        return self.engine.get_special_tokens()

    @cached_property
    def engine(self) -> Engine:
        """The loaded tokenizer. Assigning one saves loading it."""
        return Engine(self.data.decode("utf-8-sig", "replace"), self.name)

    @cached_property
    def _encoders(self) -> dict[frozenset[str], _TextEncoder]:
        # A cached property, so that `__getstate__` omits it.
        return {}

    @cached_property
    def _probe_text(self) -> str:
        """A text with at least three ids, which cannot be mistaken for a template's special id."""
        tokens = map(self.engine.backend.id_to_token, range(1000))
        ordinary_tokens = (token for token in tokens if token and token not in self._special_tokens)
        # "a" works for most tokenizers. For another script, try the vocabulary's first tokens.
        for word in chain(["a"], ordinary_tokens):
            try:
                if len(self.engine.encode([word]).values):
                    return f"{word} {word} {word}"
            except InputError:  # the word is unknown, and the vocabulary has no unknown token
                continue
        raise InputError(f"{self.name} encodes no text. Check that its vocabulary is not empty.")
