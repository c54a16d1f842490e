"""Sharded, compressed sentence pairs, streamed to PyTorch as length-bucketed batches."""

from shardstream.errors import (
    DamagedDataError,
    DatasetExistsError,
    DatasetNotFoundError,
    InputError,
    OptionError,
    ShardstreamError,
    StateError,
    StorageError,
    VersionError,
)
from shardstream.version import __version__ as __version__

# Imported on first use: writers should not wait for torch, nor readers for Arrow.
lazy from shardstream.augment.spans import SpanCorruption
lazy from shardstream.augment.subwords import SubwordSampling
lazy from shardstream.augment.text import TextAugmentation
lazy from shardstream.batch.gather import Rows
lazy from shardstream.batch.layout import Layout
lazy from shardstream.batch.template import Template
lazy from shardstream.compute.fields import compute_fields
lazy from shardstream.compute.outputs import collect_outputs
lazy from shardstream.encode.filters import Filters
lazy from shardstream.ingest.corpus import Corpus
lazy from shardstream.inspection.export.blocks import unpack_blocks
lazy from shardstream.inspection.export.exporting import export
lazy from shardstream.integrations.log_probs import sum_response_log_probs
lazy from shardstream.layouts.bi_encoder import BiEncoder
lazy from shardstream.layouts.causal import Causal
lazy from shardstream.layouts.fields import Fields
lazy from shardstream.layouts.pair import Pair
lazy from shardstream.layouts.preference import Preference
lazy from shardstream.layouts.prompt import Prompt
lazy from shardstream.layouts.seq2seq import Seq2Seq
lazy from shardstream.loader.items import Batch, Sample
lazy from shardstream.loader.loader import Loader
lazy from shardstream.loader.updates import Update
lazy from shardstream.read.dataset import ShardDataset
lazy from shardstream.read.random_access import RandomAccessDataset
lazy from shardstream.sources.classes import check_labels
lazy from shardstream.sources.context import Context
lazy from shardstream.sources.mix import Mix
lazy from shardstream.sources.source import Source
lazy from shardstream.storage.cache import Cache
lazy from shardstream.storage.retries import Retries
lazy from shardstream.stream.stream import Stream
lazy from shardstream.text.chat import Chat
lazy from shardstream.text.learning import learn_subwords, learn_words
lazy from shardstream.text.tokenization import Tokenization
lazy from shardstream.text.vocabulary import Vocabulary
lazy from shardstream.write.added_fields import add_fields, drop_fields
lazy from shardstream.write.writer import Writer

__all__ = [
    "Batch",
    "BiEncoder",
    "Cache",
    "Causal",
    "Chat",
    "Context",
    "Corpus",
    "DamagedDataError",
    "DatasetExistsError",
    "DatasetNotFoundError",
    "Fields",
    "Filters",
    "InputError",
    "Layout",
    "Loader",
    "Mix",
    "OptionError",
    "Pair",
    "Preference",
    "Prompt",
    "RandomAccessDataset",
    "Retries",
    "Rows",
    "Sample",
    "Seq2Seq",
    "ShardDataset",
    "ShardstreamError",
    "Source",
    "SpanCorruption",
    "StateError",
    "StorageError",
    "Stream",
    "SubwordSampling",
    "Template",
    "TextAugmentation",
    "Tokenization",
    "Update",
    "VersionError",
    "Vocabulary",
    "Writer",
    "add_fields",
    "check_labels",
    "collect_outputs",
    "compute_fields",
    "drop_fields",
    "export",
    "learn_subwords",
    "learn_words",
    "sum_response_log_probs",
    "unpack_blocks",
]
