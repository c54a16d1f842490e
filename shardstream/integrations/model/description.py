"""What a model must know about a dataset, for every type of dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardstream.batch.layout import Layout
from shardstream.errors import OptionError
from shardstream.format.schema import Field
from shardstream.layouts.causal import Causal
from shardstream.layouts.preference import Preference
from shardstream.layouts.prompt import Prompt
from shardstream.loader.loader import Loader
from shardstream.plan.shape import BatchShape
from shardstream.read.dataset import ShardDataset
from shardstream.read.random_access import RandomAccessDataset
from shardstream.read.reader import DatasetReader, get_dataset_reader
from shardstream.stream.bucketing import Bucketing
from shardstream.stream.dataset_source import DatasetSource
from shardstream.stream.files import CorpusFiles
from shardstream.stream.pipeline import Pipeline
from shardstream.stream.stream import Stream
from shardstream.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class DataDescription:
    """The properties of a dataset that a model must match.

    Attributes:
        fields: The token fields that are read, from all sources.
        tokenizers: Their stored tokenizers, by `Field.tokenizer`.
        chat_writes: The dataset name and the provenance of each write that rendered chats.
        labels: The classes that the loss is taken over.
        layout: The layout of the batches, if there are any.
        max_length: The maximum number of tokens in a row, if there is a limit.
        batch_shape: The shape of the batches, or None for a stream that makes none.
    """

    fields: tuple[Field, ...]
    tokenizers: Mapping[str, Tokenizer]
    chat_writes: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    labels: tuple[str, ...] = ()
    layout: Layout | None = None
    max_length: int | None = None
    batch_shape: BatchShape | None = None


def get_stream_pipeline(stream: Stream) -> Pipeline:
    """Return the source and the stages of `stream`, which has only documented public names."""
    return stream._pipeline


def describe_dataset(dataset: Any) -> DataDescription:
    """Describe a `ShardDataset`, a `RandomAccessDataset`, a `Stream` or a `Loader` of one."""
    if isinstance(dataset, Loader):
        dataset = dataset.dataset
    if isinstance(dataset, ShardDataset | RandomAccessDataset):
        reader = get_dataset_reader(dataset)
        data = _describe_reader(reader)
        layout = reader.collator.layout
        options = reader.options
    elif isinstance(dataset, Stream):
        pipeline = get_stream_pipeline(dataset)
        data = _describe_stream_source(pipeline.source)
        stages = [stage.run for stage in pipeline.stages if isinstance(stage.run, Bucketing)]
        if not stages:
            return data
        layout = stages[-1].layout
        options = layout.apply_to_config(stages[-1].options)
    else:
        raise OptionError(
            "dataset must be a ShardDataset, RandomAccessDataset, Stream or Loader, got "
            f"{type(dataset).__name__}."
        )
    if isinstance(layout, Causal | Preference | Prompt):
        # These layouts do not learn a label, such as KTO's.
        data = replace(data, labels=())
    max_length = options.row_length or options.max_length
    return replace(data, layout=layout, max_length=max_length, batch_shape=options.shape)


def _describe_reader(reader: DatasetReader) -> DataDescription:
    fields: list[Field] = []
    tokenizers = {}
    chat_writes = []
    for member in reader.data.members:
        for field in member.schema.token_fields:
            if field.name not in member.loaded_fields:
                continue
            fields.append(field)
            if field.tokenizer and field.tokenizer in member.stored.tokenizers:
                tokenizers[field.tokenizer] = reader.inputs.tokenizers.load_for_field(field)
        # A list of shards has no manifest.
        manifest = getattr(member.stored, "manifest", None)
        if not manifest:
            continue
        for write in manifest.provenance:
            if "chat" in write:
                chat_writes.append((member.directory.name, write))
    unique_fields = tuple(dict.fromkeys(fields))
    return DataDescription(unique_fields, tokenizers, tuple(chat_writes), reader.labels)


def _describe_stream_source(source: Any) -> DataDescription:
    if isinstance(source, DatasetSource):
        return describe_dataset(source._dataset)
    if not isinstance(source, CorpusFiles):
        return DataDescription((), {})
    config = source._encoding
    encoders = config.encoders.values()
    data = DataDescription(
        fields=tuple(encoder.field for encoder in encoders),
        tokenizers={encoder.tokenizer.key: encoder.tokenizer for encoder in encoders},
    )
    if config.chat:
        data = replace(data, chat_writes=(("The stream", config.chat.provenance),))
    return data
