"""`shardstream report`."""

import json
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated

from typer import Option

from shardstream.cli import batching
from shardstream.cli.arguments import AsJson, Definition
from shardstream.cli.definitions import load_definition
from shardstream.cli.output import escape_control_characters
lazy from shardstream.inspection.export.destination import Destination
lazy from shardstream.inspection.report.page import choose_default_layout, render_report
lazy from shardstream.storage.messages import redact_secrets

_DEFAULT_BATCH_SIZE = 16
_DEFAULT_MAX_TOKENS = 4096


def report(
    dataset: Definition,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Path or URL of the HTML file.")
    ],
    max_tokens: batching.MaxTokens = None,
    batch_size: batching.BatchSize = None,
    world_size: batching.WorldSize = None,
    workers: batching.Workers = 0,
    layout: batching.LayoutName = None,
    padding_free: batching.PaddingFree = False,
    max_length: batching.MaxLength = None,
    too_long: batching.TooLong = None,
    window_bytes: batching.WindowBytes = None,
    step_multiple: batching.StepMultiple = None,
    global_batches: batching.GlobalBatches = None,
    balance: batching.Balance = None,
    bucket: batching.Bucket = None,
    seed: batching.Seed = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write an HTML page of lengths, filters, tokens, loss masks and the first batches.

    Example: shardstream report corpus/ --output report.html --max-tokens 4096 --world-size 4
    """
    definition = load_definition(dataset)
    has_limit = definition.reader is not None and definition.reader.options.yields_batches
    if not (has_limit or max_tokens or batch_size):
        if padding_free:
            max_tokens = _DEFAULT_MAX_TOKENS
        else:
            # Unlike a token budget, a row count holds samples of any length.
            batch_size = _DEFAULT_BATCH_SIZE
    inputs = batching.open_inputs(
        definition,
        layout,
        max_tokens=max_tokens,
        batch_size=batch_size,
        max_length=max_length,
        too_long=too_long,
        window_bytes=window_bytes,
        global_batches=global_batches,
        balance=balance,
        bucket=bucket,
        seed=seed,
    )
    if not inputs.layout:
        inputs = replace(inputs, layout=choose_default_layout(inputs))
    reader = batching.open_batch_reader(inputs, padding_free)

    with ExitStack() as stack:
        destination = Destination(overwrite, stack)
        # Opening first rejects an existing file before any window is read.
        with destination.open(output) as file:
            page = render_report(
                reader,
                redact_secrets(dataset),
                world_size=world_size or definition.world_size,
                lane_count=max(workers, 1),
                step_multiple=step_multiple or definition.step_multiple,
            )
            # A path can contain lone surrogates.
            file.write(page.encode(errors="backslashreplace"))
        destination.publish()
    if not destination.staged_files:
        # The page went to a stream, which a summary would corrupt.
        return
    if as_json:
        print(json.dumps({"file": redact_secrets(output)}))
    else:
        print(escape_control_characters(f"Wrote {redact_secrets(output)}"))
