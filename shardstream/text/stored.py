"""Decodes ids with the tokenizers that a dataset stores."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

from shardstream.errors import OptionError, VersionError
from shardstream.format.block import Column
from shardstream.format.schema import TARGET, Field
from shardstream.sources.concat import ConcatSource
from shardstream.sources.view import MemberSource
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.lookup import LookupTokenizer
from shardstream.text.sentencepiece import SentencePieceTokenizer
from shardstream.text.tokenizer import Tokenizer

_LOADER_BY_KIND: dict[str, Callable[[bytes, str], Tokenizer]] = {
    JsonTokenizer.kind: JsonTokenizer,
    LookupTokenizer.kind: LookupTokenizer.from_stored,
    SentencePieceTokenizer.kind: SentencePieceTokenizer.from_stored,
}


def load_tokenizer(members: Sequence[MemberSource], key: str) -> Tokenizer:
    """Load the tokenizer with the hash `key` from the first of `members` that stores it."""
    member = next((member for member in members if key in member.stored.tokenizers), None)
    if not member:
        raise OptionError(
            f"The shards in {members[0].directory.name} hold no tokenizer. Open their dataset "
            "instead."
        )
    entry = member.stored.tokenizers[key]
    if entry.kind not in _LOADER_BY_KIND:
        raise VersionError(f"{entry.file} is a {entry.kind} tokenizer. Upgrade shardstream.")
    return _LOADER_BY_KIND[entry.kind](member.stored.read_file(entry), entry.name)


class Decoder:
    """Decodes the fields of `source`. Each tokenizer is loaded on first use."""

    def __init__(self, source: ConcatSource) -> None:
        self._source = source
        self.get_tokenizer = cache(partial(load_tokenizer, source.members))

    def decode(self, rows: Iterable[Iterable[int]], name: str | None) -> list[str]:
        """Return `rows` as text, without prefixes, tags, padding and special tokens but unknown.

        `name` selects the field whose tokenizer is used. The default is `tgt`, or else the first.
        """
        fields = self._find_fields(name)
        tokenizer = self.get_tokenizer(fields[0].tokenizer)
        special_ids: set[int | None] = set(tokenizer.get_special_tokens().values())
        special_ids.discard(fields[0].unk_id)
        for field in fields:
            special_ids.update((field.pad_id, field.eos_id, *field.suffix))

        def drop_special_ids(ids: Iterable[int]) -> tuple[int, ...]:
            # Labels are padded with a negative id.
            return tuple(
                token_id for token_id in ids if token_id >= 0 and token_id not in special_ids
            )

        prefixes: set[tuple[int, ...]] = {()}
        for field in fields:
            prefixes.add(drop_special_ids(field.prefix))
            # A model may generate a tag without the rest of the prefix.
            prefixes.add(drop_special_ids(field.tag))
        texts = []
        for row in rows:
            ids = drop_special_ids(row)
            start = max(len(prefix) for prefix in prefixes if ids[: len(prefix)] == prefix)
            texts.append(tokenizer.decode(ids[start:]))
        return texts

    def decode_column(self, field: Field, column: Column) -> list[Any]:
        """Return the stored `column` of a `field` that has a tokenizer or class names, as text."""
        values = column.values.tolist()
        if not field.tokenizer:
            return [field.labels[value] for value in values]
        decode = self.get_tokenizer(field.tokenizer).decode
        bounds = column.flatten().bounds.tolist()
        return column.group_values([decode(values[start:stop]) for start, stop in pairwise(bounds)])

    def _find_fields(self, name: str | None) -> list[Field]:
        """Return the distinct definitions of the field `name` among the source's members."""
        fields = [
            field
            for member in self._source.members
            for field in member.schema.fields
            if field.tokenizer
        ]
        names = [field.name for field in fields]
        if not name:
            name = TARGET
            if names and TARGET not in names:
                name = names[0]
        if name not in names:
            raise OptionError(
                f"{self._source.name} holds no tokenizer for {name!r}. Write the dataset with one."
            )
        return list(dict.fromkeys(field for field in fields if field.name == name))
