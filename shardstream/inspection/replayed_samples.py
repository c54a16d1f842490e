"""The samples of replayed batches, as plain Python values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardstream.batch.model_rows import ModelRows, replace_with_rows
from shardstream.inspection.definition import DataDefinition
from shardstream.inspection.export.samples import read_samples_at
from shardstream.inspection.replay import StepBatch
from shardstream.inspection.search import find_position
from shardstream.read.reader import DatasetReader
from shardstream.text.stored import Decoder


class ReplayedSample(NamedTuple):
    source_name: str  # empty without a mix
    stored_index: int
    values: dict[str, Any]


def read_replayed_samples(
    definition: DataDefinition,
    batches: Sequence[StepBatch],
    max_samples: int | None,
    decode: bool,
    marks_learned_tokens: bool,
) -> Iterator[list[ReplayedSample]]:
    """Yield up to `max_samples` of each of `batches`, with all their fields.

    Without `decode`, the ids are the model's rows. With it, the text is the stored one, unless the
    dataset augments its samples, draws texts or adds a context. `definition` has the reader that
    made `batches`. `marks_learned_tokens` is that of `read_samples_at`.
    """
    reader = definition.reader
    assert reader
    names = definition.source_names
    indices_by_source: dict[int, list[int]] = {}
    for batch in batches:
        for source_index, index in zip(batch.sources[:max_samples], batch.indices, strict=False):
            indices_by_source.setdefault(source_index, []).append(index)
    # One iterator serves all batches of a source, so that they share its block cache.
    iterators = {}
    for source_index, indices in indices_by_source.items():
        # A reader's views hold only the fields that its layout reads, so the source is opened too.
        source = definition.open_samples([names[source_index]], ignores_context=True)
        positions = []
        for index in indices:
            position = find_position(source, index)
            assert position is not None
            positions.append(position)
        iterators[source_index] = read_samples_at(source, positions, decode, marks_learned_tokens)

    changes_text = bool(reader.augmenter) or definition.has_context
    decoder = Decoder(reader.data)
    for batch in batches:
        samples = []
        rows = zip(batch.sources[:max_samples], batch.indices, batch.model_rows, strict=False)
        for source_index, index, model_rows in rows:
            values = next(iterators[source_index])
            if not decode:
                values = replace_with_rows(values, model_rows)
            elif changes_text:
                values = _decode_rows(values, model_rows, reader, decoder)
            samples.append(ReplayedSample(names[source_index], index, values))
        yield samples


def _decode_rows(
    sample: dict[str, Any], model_rows: ModelRows, reader: DatasetReader, decoder: Decoder
) -> dict[str, Any]:
    """Return `sample` with the text of `model_rows`."""
    values = replace_with_rows(sample, model_rows)
    schema = reader.data.schema
    for name, ids in model_rows.items():
        # A row that joins fields has the name of none, and they share one tokenizer.
        field = schema.get(name) or schema.token_fields[0]
        if ids is not None and field.tokenizer:
            values[name] = decoder.get_tokenizer(field.tokenizer).decode(ids)
    return values
