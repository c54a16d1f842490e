"""Replay of the steps that precede a saved state, given only the state and the dataset."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from shardstream.batch.layout import Layout
from shardstream.batch.model_rows import ModelRows, get_model_rows
from shardstream.batch.window import Window
from shardstream.errors import OptionError, StateError
from shardstream.format.schema import LABEL, SCORES
from shardstream.inspection.steps import load_batch
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.layouts.causal import Causal
from shardstream.layouts.fields import Fields
from shardstream.layouts.pair import Pair
from shardstream.layouts.preference import Preference
from shardstream.layouts.seq2seq import Seq2Seq
from shardstream.plan.cursor import Cursor, StateCodec, parse_state
from shardstream.plan.options import BatchingConfig
from shardstream.read.candidates import CandidateView
from shardstream.read.legacy_orders import get_reader_for_cursor
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs
from shardstream.read.windows import WindowReader
from shardstream.sources.mix import Mix
from shardstream.sources.source import Source

# A state has one of these keys if its order depends on Python objects that it does not store.
_DATASET_KEYS = frozenset({"stream", "augment"})
_SOURCE_KEYS = frozenset({"mix", "renamed", "tags"})
# The fields of `BatchingConfig` that the layout sets.
_LAYOUT_OPTIONS = (
    "pad_to",
    "pad_to_multiple_of",
    "rows_multiple_of",
    "pack",
    "row_length",
    "padding_free",
    "no_duplicates",
    "rows_per_sample",
    "is_contrastive",
    "coarse_buckets",
)


class StepBatch(NamedTuple):
    """The batch of one rank at one step."""

    step: int
    rank: int
    indices: list[int]
    is_filler: bool
    model_rows: list[ModelRows]  # one for each sample
    sources: list[int]  # each sample's source index, which is 0 without a mix


def open_reader_for_state(source: Any, state: Any) -> tuple[DatasetReader, Cursor]:
    """Open `source` with the options of `state`, and return its cursor too.

    A state does not name its layout, so this tries built-in layouts until one reproduces its order.
    """
    python_keys = _DATASET_KEYS
    if not isinstance(source, Source | Mix | list):
        python_keys |= _SOURCE_KEYS
    if isinstance(state, Mapping) and python_keys & {*state, *state.get("options", ())}:
        raise StateError(
            "A state does not hold the definition of a Mix or a Stream, a Source or an "
            "augmentation, or of a layout that draws negatives. Except for a Stream, pass the "
            "ShardDataset as MODULE:NAME, or restore the state in Python and call "
            "dataset.batch_at(step)."
        )
    # This rejects a malformed state before its keys are read.
    parse_state(state, is_stream=False)
    config = _restore_config(state["options"])
    layouts: Iterable[Layout | None] = [None]
    if config.yields_batches:
        layouts = _iterate_candidate_layouts(state["options"])
    # The first candidate is the likeliest, so its mismatch is the one to report.
    first_problem = None
    for layout in layouts:
        try:
            reader = DatasetReader(ReaderInputs.open(source, layout, config))
            return reader, load_cursor(reader, state)
        except OptionError:
            # The layout does not fit the dataset's fields.
            continue
        except StateError as error:
            if not first_problem:
                first_problem = error.problem.removesuffix(".")
    raise StateError(
        f"{first_problem or 'No built-in layout fits this state'}. Pass the dataset that was "
        "trained on. For a custom layout, pass the ShardDataset as MODULE:NAME, or restore the "
        "state in Python and call dataset.batch_at(step)."
    )


def load_cursor(reader: DatasetReader, state: Any) -> Cursor:
    """Return the cursor of `state`, or raise `StateError` if it has other data or options."""
    return StateCodec(partial(_describe_state, reader)).load(state)


def _restore_config(saved_options: Mapping[str, Any]) -> BatchingConfig:
    """Return the config that the user passed, before the layout adjusted it."""
    names = {field.name for field in fields(BatchingConfig)} - set(_LAYOUT_OPTIONS)
    config = BatchingConfig(**{name: saved_options[name] for name in names & saved_options.keys()})
    if "row_length" in saved_options:
        bucket = saved_options.get("bucket")
        return replace(config, max_length=saved_options["row_length"], bucket=bucket)
    if "padding_free" in saved_options:
        return config
    if "coarse_buckets" not in saved_options:
        # The state omits bucket=True, which is not the default of every layout.
        config = replace(config, bucket=saved_options.get("bucket", True))
    if config.max_tokens:
        # The state holds the token budget divided by the rows of a sample.
        rows_per_sample = saved_options.get("rows_per_sample", 1)
        config = replace(config, max_tokens=config.max_tokens * rows_per_sample)
    return config


def _describe_state(reader: DatasetReader, cursor: Cursor) -> dict[str, Any]:
    return get_reader_for_cursor(reader, cursor).description.to_json(cursor)


def _iterate_candidate_layouts(saved_options: Mapping[str, Any]) -> Iterator[Layout]:
    """Yield the built-in layouts that could have saved `saved_options`, the likeliest first."""
    for padding_options in _list_padding_options(saved_options):
        for layout in _iterate_base_layouts(saved_options, padding_options):
            yield layout
            if isinstance(layout, Causal):
                # These two keep the undesirable answers of a KTO dataset.
                yield replace(layout, drop_undesirable=False)
                yield replace(layout, keep=[LABEL])
            if isinstance(layout, Causal | Seq2Seq):
                # This one ignores a stored loss mask.
                yield replace(layout, mask=False)


def _list_padding_options(saved_options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each set of layout keywords that gives the saved padding."""
    if "padding_free" in saved_options:
        return [{"padding_free": True}]
    multiples = {
        "pad_to_multiple_of": saved_options.get("pad_to_multiple_of", 1),
        "rows_multiple_of": saved_options.get("rows_multiple_of", 1),
    }
    widths = saved_options.get("pad_to", [])
    candidates = []
    if widths == [saved_options.get("max_length")]:
        candidates.append({"padding": "max_length", **multiples})
    candidates.append({"shapes": widths, **multiples})
    return candidates


def _iterate_base_layouts(
    saved_options: Mapping[str, Any], padding: Mapping[str, Any]
) -> Iterator[Layout]:
    """Yield the layouts, with the keywords `padding`, that could have the saved length function."""
    # In "src+1 tgt+1" or "src+tgt+3", a term is the fields of one row and its special token count.
    terms = [term.split("+")[:-1] for term in str(saved_options.get("fields")).split()]
    names = [name for term in terms for name in term]
    if not names:
        return
    first = names[0]
    second = names[1] if len(names) > 1 else None
    pack: bool | Literal["concatenate"] = bool(saved_options.get("pack"))
    if "row_length" in saved_options:
        pack = "concatenate"
    # A state without "reads" was saved by a layout that read all fields.
    read_names = str(saved_options.get("reads", " ".join([*names, LABEL]))).split()
    extra_names = [name for name in read_names if name not in names]
    label = extra_names[0] if extra_names else None

    if "rows_per_sample" in saved_options:
        yield Preference(max_prompt_length=saved_options.get("max_prompt_length"), **padding)
    else:
        yield Causal(pack=pack, **padding)
    if len(terms) == len(names):
        # Each field is a separate row.
        yield Seq2Seq(first, second, **padding)
        yield Seq2Seq(first, second, keep=extra_names, **padding)
        yield BiEncoder(
            first,
            second,
            label=label,
            negatives=names[2:],
            no_duplicates="no_duplicates" in saved_options,
            **padding,
        )
        bucket_field = saved_options.get("bucketed_by")
        if "padding_free" not in padding:
            yield Fields(bucket_field, **padding)
            yield Fields(bucket_field, only=[*names, *extra_names], **padding)
            yield Fields(bucket_field, only=names, **padding)
        yield Causal(response=first, mask=second, pack=pack, **padding)
    if len(terms) == 1:
        # The fields are joined in one row, in an order that the state does not record.
        for left, right in ((first, second), (second, first)):
            if left:
                yield Pair(left, right, label=label, **padding)
                yield Causal(left, right, pack=pack, separator=(), **padding)


def replay_last_steps(
    reader: DatasetReader, cursor: Cursor, step_count: int | None
) -> Iterator[StepBatch]:
    """Yield the batches of all ranks in the `step_count` steps of `reader` before `cursor`.

    If `step_count` is None, yield the update that ends at `cursor`, or else one step.
    """
    if not cursor.steps:
        raise StateError(
            f"This state is at the start of epoch {cursor.epoch}, so no step precedes it. Pass "
            "the state of the batch or the update to show."
        )
    if not step_count:
        last_segment = cursor.segments[-1]
        ends_update = last_segment.steps % last_segment.step_multiple == 0
        step_count = last_segment.step_multiple if ends_update else 1
    for step in range(max(cursor.steps - step_count, 0), cursor.steps):
        # The topology can differ between steps, if the run was resumed with another one.
        start = cursor.seek(step)
        segment = start.segments[-1]
        world_size, lane_count, _ = segment.topology
        window_reader = WindowReader(reader, start)
        schedule = window_reader.build_schedule()
        for rank in range(world_size):
            batch, is_filler = load_batch(window_reader, schedule, rank, segment.steps, lane_count)
            model_rows = [_get_rows(reader, batch.window, row) for row in batch.rows.tolist()]
            sources = [0] * len(model_rows)
            if batch.sources is not None:
                sources = batch.sources.tolist()
            yield StepBatch(step, rank, batch.indices.tolist(), is_filler, model_rows, sources)


def _get_rows(reader: DatasetReader, window: Window, row: int) -> ModelRows:
    """Return `get_model_rows`. After a draw, also replace the stored candidates and scores."""
    rows = get_model_rows(window, row)
    for member in reader.data.members:
        if not (isinstance(member, CandidateView) and member.draws_texts):
            continue
        # The stored lists would not line up with the drawn texts.
        for name in (SCORES, *(field.name for field in member.negatives)):
            rows.setdefault(name, None)
        if member.scores:
            scores = window.columns[member.scores.name].slice(row, row + 1)
            rows[member.scores.name] = scores.values.tolist()
    return rows
