"""Stored samples as Arrow tables, in write order."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardstream.errors import OptionError, format_option
from shardstream.format.block import Block
from shardstream.format.schema import Field, Schema
from shardstream.ingest.formats.datasets import read_stored_runs, to_arrow_array
from shardstream.sources.concat import ConcatSource
from shardstream.text.roles import get_task_ids
from shardstream.text.stored import Decoder


def read_tables(source: ConcatSource, names: Sequence[str], decode: bool) -> Iterator[pa.Table]:
    """Yield the fields `names` of `source`, or all fields if `names` is empty.

    Ids include their special tokens, and their dtype may vary between tables. With `decode`, they
    become text and class names.
    """
    fields = _select_fields(source, names)
    if decode and not any(field.tokenizer or field.labels for field in fields):
        raise OptionError(
            f"{source.name} holds no tokenizer to decode with.",
            remedy=f"Omit {format_option('decode')}.",
        )
    decoder = Decoder(source)
    metadata = None if decode else _describe_classes(fields)
    # An added field that is not exported need not be read, or be complete.
    exported_names = [field.name for field in fields]
    projected = ConcatSource([[member.project(exported_names) for member in source.members]])
    for member, block in read_stored_runs(projected):
        columns = {}
        for field in fields:
            # Special tokens can differ between the concatenated datasets.
            member_field = member.schema.get(field.name) or field
            if decode and (field.tokenizer or field.labels):
                texts = _decode_field(decoder, member_field, member.schema, block)
                columns[field.name] = pa.array(
                    texts, pa.list_(pa.string()) if field.is_list else None
                )
            else:
                column = block[field.name].wrap_rows(member_field.prefix, member_field.suffix)
                columns[field.name] = to_arrow_array(field, column)
        yield pa.table(columns, metadata=metadata)


def _select_fields(source: ConcatSource, names: Sequence[str]) -> list[Field]:
    schema = source.members[0].schema
    if not names:
        return list(schema.fields)
    fields = []
    # A repeated name is exported once.
    for name in dict.fromkeys(names):
        field = schema.get(name)
        if field is None:
            raise OptionError(f"{source.name} has no field {name!r}. It holds {schema.describe()}.")
        fields.append(field)
    return fields


def _describe_classes(fields: Sequence[Field]) -> dict[str, str] | None:
    """Return the schema metadata in which Hugging Face's datasets keeps the names of class ids."""
    features = {
        field.name: {"names": field.labels, "_type": "ClassLabel"}
        for field in fields
        if field.labels
    }
    if not features:
        return None
    return {"huggingface": json.dumps({"info": {"features": features}})}


def _decode_field(decoder: Decoder, field: Field, schema: Schema, block: Block) -> list[Any]:
    column = block[field.name]
    texts = decoder.decode_column(field, column.flatten())
    # A byte-level tokenizer stores the space after a prefix in the text's first token.
    task_ids = get_task_ids(field, schema, lambda other: decoder.get_tokenizer(other.tokenizer))
    if task_ids and all(text.startswith(" ") for text in texts):
        texts = [text[1:] for text in texts]
    return column.group_values(texts)
