"""A `Source` as the input of a write."""

from collections.abc import Iterator

import pyarrow as pa

from shardstream.encode.config import EncoderConfig
from shardstream.errors import OptionError
from shardstream.ingest.formats.datasets import read_stored_runs, to_arrow_array
from shardstream.sources.concat import ConcatSource


def check_keeps_tokenizers(data: ConcatSource, config: EncoderConfig) -> None:
    """Raise if `config` would store the ids of `data` under another tokenizer."""
    encoders = config.adapt_to_fields([field.name for field in data.schema.fields]).encoders
    for field in data.schema.token_fields:
        encoder = encoders.get(field.name)
        if encoder and field.tokenizer and encoder.tokenizer.key != field.tokenizer:
            raise OptionError(
                f"The Source holds {field.name} as the ids of another tokenizer than "
                f"{encoder.tokenizer.name}.",
                remedy="Omit the tokenizer to copy the ids. To tokenize a kept text again, read it "
                f"as fields={{{field.name!r}: '{field.name}_text'}}.",
            )


def read_source_tables(data: ConcatSource) -> Iterator[pa.Table]:
    """Yield the samples of `data` as a `ShardDataset` does: with prefixes, tags and class ids."""
    for member, block in read_stored_runs(data):
        columns = {}
        for field in member.schema.fields:
            column = block[field.name].wrap_rows(field.prefix, field.suffix)
            columns[field.name] = to_arrow_array(field, column)
        yield pa.table(columns)
