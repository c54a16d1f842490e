"""A dataset's `decode` attribute, which converts token ids to text."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardstream.errors import OptionError
from shardstream.format.schema import INPUT_IDS, SOURCE
from shardstream.sources.concat import ConcatSource
lazy from shardstream.text.stored import Decoder


class DecodeFunction:
    """Decodes with the tokenizers that `data` stores, which it loads at the first call."""

    def __init__(self, data: ConcatSource) -> None:
        self._data = data
        self._decoder: Any = None

    def __call__(self, ids: Any, field: str | None = None) -> Any:
        """Return a row of ids as text, or several rows or a batch as a list of texts.

        Special tokens and tags are omitted.

        Args:
            ids: One row of token ids, a sequence of rows, or a batch.
            field: The field whose tokenizer applies. By default the target, or else the first.
        """
        if self._decoder is None:
            self._decoder = Decoder(self._data)
        if isinstance(ids, Mapping):
            ids, field = self._select_rows(ids, field)
        rows = _convert_to_list(ids)
        if rows and isinstance(rows[0], Sequence):
            return self._decoder.decode(map(_convert_to_list, rows), field)
        return self._decoder.decode([rows], field)[0]

    def _select_rows(self, batch: Mapping[str, Any], field: str | None) -> tuple[Any, str | None]:
        """Return the rows to decode and their field: the labels, or else the input ids."""
        # One-dimensional labels are classes or scores, and not token ids.
        if field != SOURCE and getattr(batch.get("labels"), "ndim", 0) > 1:
            return batch["labels"], field
        if INPUT_IDS not in batch:
            raise OptionError(f"The batch has {list(batch)}. Pass the one to decode.")
        if not field and any(member.schema.get(SOURCE) for member in self._data.members):
            field = SOURCE
        return batch[INPUT_IDS], field or None

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker loads its own tokenizers, and only if it decodes.
        return type(self), (self._data,)


def _convert_to_list(ids: Any) -> list[Any]:
    if hasattr(ids, "tolist"):
        return list(ids.tolist())
    return [item.tolist() if hasattr(item, "tolist") else item for item in ids]
