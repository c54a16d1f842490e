"""`shardstream head`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from shardstream.cli.arguments import Definition
from shardstream.cli.definitions import load_definition
from shardstream.cli.output import escape_control_characters, show_progress
from shardstream.errors import OptionError, StateError
lazy from shardstream.batch.layout import Layout
lazy from shardstream.batch.model_rows import replace_with_rows
lazy from shardstream.format.schema import INPUT_IDS, SCORES, Schema, can_be_list, is_preference
lazy from shardstream.inspection.definition import DataDefinition
lazy from shardstream.inspection.export.samples import iterate_model_rows, read_samples_at
lazy from shardstream.inspection.replay import load_cursor, open_reader_for_state, replay_last_steps
lazy from shardstream.inspection.replayed_samples import read_replayed_samples
lazy from shardstream.inspection.search import find_position, get_stored_index, search_samples
lazy from shardstream.layouts import resolve_layout
lazy from shardstream.sources.concat import ConcatSource

_DEFAULT_SAMPLE_COUNT = 5


def head(
    dataset: Definition,
    samples: Annotated[
        int | None,
        Option("--samples", "-n", min=0, help="Number of samples. With --state, per batch."),
    ] = None,
    index: Annotated[int | None, Option(min=0, help="Show the sample with this index.")] = None,
    search: Annotated[
        str | None,
        Option(metavar="TEXT", help="Show the first samples that contain this text, in any case."),
    ] = None,
    state: Annotated[
        Path | None, Option(help="Show the step that ended at the state in this JSON file.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Number of steps to show, ending at --state.")
    ] = None,
    ids: Annotated[bool, Option("--ids", help="Show the model's input ids, not text.")] = False,
    layout: Annotated[
        str | None, Option(help="With --ids: the layout that builds the rows, such as pair.")
    ] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="With --ids: truncate rows to this many tokens.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the samples as JSON Lines.")] = False,
) -> None:
    """Show the first samples, or those of a step on all ranks, decoded if there is a tokenizer.

    Example: shardstream head corpus/ -n 3
    """
    selectors = [value for value in (index, state, search) if value is not None]
    if len(selectors) > 1 or (steps and not state):
        raise OptionError("Pass either --index, or --search, or --state with or without --steps.")
    if (layout or max_length) and (state or not ids):
        raise OptionError("--layout and --max-length require --ids, and conflict with --state.")
    definition = load_definition(dataset)
    if state:
        _print_steps(definition, state, steps, samples, ids, as_json)
        return

    if samples is None:
        samples = _DEFAULT_SAMPLE_COUNT if index is None else 1
    # A dataset's rows are those of its own layout, unless the flags name another.
    inputs = definition.reader.inputs if definition.reader else None
    row_layout = None
    if layout:
        row_layout = resolve_layout(layout)
    elif inputs:
        row_layout = inputs.layout
    if inputs and not max_length:
        max_length = inputs.options.max_length

    has_samples = False
    for name in definition.source_names:
        source = definition.open_samples([name])
        positions = _select_positions(source, index, search, samples)
        # JSON keeps the loss mask as a field, so its text needs no marks.
        records = read_samples_at(source, positions, not ids, marks_learned_tokens=not as_json)
        source_layout = row_layout or _choose_layout(source.members[0].schema, max_length)
        if ids and source_layout:
            model_rows = iterate_model_rows(source, positions, source_layout, max_length)
            records = map(replace_with_rows, records, model_rows, strict=True)
        indices = [get_stored_index(source, position) for position in positions]
        _print_samples(name, indices, records, as_json)
        has_samples |= bool(positions)

    if has_samples or samples == 0:
        return
    if search is not None:
        raise OptionError(f"No sample contains {search!r}.")
    counts = f"{source.name} has {source.sample_count:,} samples"
    raise OptionError(
        f"No sample has the index {index:,}. {counts}, and --index counts from 0 in write order, "
        "before a Source selects samples."
    )


def _select_positions(
    source: ConcatSource, index: int | None, search: str | None, max_count: int
) -> Sequence[int]:
    """Return the positions in `source` of up to `max_count` samples to show."""
    if search is not None:
        with show_progress("Searching") as update_progress:
            matches = search_samples(
                source, search, lambda fraction: update_progress(fraction, "Searching")
            )
            return list(islice(matches, max_count))
    start = 0 if index is None else find_position(source, index)
    if start is None:
        return []
    return range(start, min(start + max_count, source.sample_count))


def _print_samples(
    source_name: str, indices: list[int], samples: Iterable[dict[str, Any]], as_json: bool
) -> None:
    """Print `samples`. `source_name` is empty unless they belong to a mix."""
    if source_name and indices and not as_json:
        print(escape_control_characters(f"source {source_name}:"))
    index_width = len(str(max(indices, default=0) + 1))
    for index, sample in zip(indices, samples, strict=True):
        if not as_json:
            print(_format_sample(sample, index, index_width))
        elif source_name:
            print(json.dumps({"source": source_name, "index": index, "sample": sample}))
        else:
            print(json.dumps(sample))


def _choose_layout(schema: Schema, max_length: int | None) -> Layout | None:
    """Return the layout that builds the rows, or None to show each field as it is stored."""
    if is_preference([field.name for field in schema.token_fields]):
        return resolve_layout("preference")
    if schema.is_joined or (max_length and schema.get(INPUT_IDS)):
        return resolve_layout("causal")
    if max_length:
        return resolve_layout("fields")
    return None


def _load_state(state_file: Path) -> Any:
    try:
        state = json.loads(state_file.read_bytes())
    except ValueError:
        raise StateError(f"{state_file} is not JSON. Save batch.state with json.dump.") from None
    if isinstance(state, dict) and "loader" in state:
        # ShardTrainer's checkpoints nest the state under this key.
        return state["loader"]
    return state


def _print_steps(
    definition: DataDefinition,
    state_file: Path,
    step_count: int | None,
    max_samples: int | None,
    shows_ids: bool,
    as_json: bool,
) -> None:
    """Print up to `max_samples` of each batch in the `step_count` steps before a saved state."""
    state = _load_state(state_file)
    if definition.reader:
        reader = definition.reader
        cursor = load_cursor(reader, state)
    else:
        reader, cursor = open_reader_for_state(definition.source, state)
        definition = replace(definition, reader=reader)
    batches = list(replay_last_steps(reader, cursor, step_count))
    samples = read_replayed_samples(
        definition, batches, max_samples, not shows_ids, marks_learned_tokens=not as_json
    )

    stored_count = sum(member.stored.sample_count for member in reader.data.members)
    index_width = len(str(stored_count))
    for batch, batch_samples in zip(batches, samples, strict=True):
        if not as_json:
            contents = "a filler" if batch.is_filler else f"{len(batch.indices):,} sample(s)"
            print(f"epoch {cursor.epoch}, step {batch.step:,}, rank {batch.rank}: {contents}")
        for source_name, index, sample in batch_samples:
            source_entry = {"source": source_name} if source_name else {}
            if as_json:
                record = {
                    "step": batch.step,
                    "rank": batch.rank,
                    **source_entry,
                    "index": index,
                    "is_filler": batch.is_filler,
                    "sample": sample,
                }
                print(json.dumps(record))
            else:
                # The parentheses keep the name apart from a field called `source`.
                labels = {f"({key})": value for key, value in source_entry.items()}
                print(_format_sample(labels | sample, index, index_width))


def _format_sample(sample: dict[str, Any], index: int, index_width: int) -> str:
    """Return one line for each field of `sample`, with `index` on the first."""
    name_width = max(map(len, sample))
    label = str(index)
    lines = []
    for name, value in sample.items():
        for text in _format_lines(name, value):
            line = f"{label:>{index_width}}  {name:{name_width}}  {text}"
            lines.append(escape_control_characters(line))
            label = ""
    return "\n".join(lines)


def _format_lines(name: str, value: Any) -> list[str]:
    """Return one line for each text of a list, and one for any other value."""
    if isinstance(value, list) and value:
        if name == SCORES and isinstance(value[0], float):
            return [" ".join(f"{score:g}" for score in value)]
        is_ids = isinstance(value[0], list) and all(isinstance(item, int) for item in value[0])
        if can_be_list(name) and (is_ids or isinstance(value[0], str)):
            return [_format_value(item) for item in value]
    return [_format_value(value)]


def _format_value(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    if all(isinstance(item, int) for item in value):
        return " ".join(map(str, value))
    return f"{len(value):,} rows of floats"
