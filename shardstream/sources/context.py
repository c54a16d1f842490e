"""`Context`: the previous sentences of a document, as an option of a `Source`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardstream.errors import OptionError, validate_int
from shardstream.format.schema import MAX_ID

_MAX_PREVIOUS = 1024


@dataclass(frozen=True, kw_only=True)
class Context:
    """Puts the previous sentences of a sample's document before each of its sides.

    It is for the layouts `Seq2Seq` and `Causal`, and the context is never learned. A sample over a
    length limit first loses whole sentences of context, oldest first and on both sides alike.
    Context has only samples that the source selects, and never skips one that it does not.

    Args:
        by: The number or string field that identifies a document, by its name before this `Source`
            renames it. A document's samples must be consecutive. "" and NaN mean no document.
        previous: The maximum number of sentences of context.
        separator: What follows each sentence of context: a token of the dataset's tokenizer, an
            id, or a list of ids.
    """

    by: str
    previous: int = 1
    separator: str | int | Sequence[int]

    def __post_init__(self) -> None:
        if not (isinstance(self.by, str) and self.by):
            raise OptionError(
                f'by must be the name of one field, such as "document", got {self.by!r:.60}.'
            )
        previous = validate_int("previous", self.previous, 0, _MAX_PREVIOUS)
        object.__setattr__(self, "previous", previous)
        if not isinstance(self.separator, str):
            values = np.ravel(self.separator).tolist()
            ids = tuple(validate_int("An id of the separator", i, 0, MAX_ID) for i in values)
            object.__setattr__(self, "separator", ids)
