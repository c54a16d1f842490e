"""`shardstream plan`."""

import json
from dataclasses import asdict

from shardstream.cli import batching
from shardstream.cli.arguments import AsJson, Definition
from shardstream.cli.definitions import load_definition
from shardstream.cli.output import format_size, print_rows
lazy from shardstream.inspection.forecast import Forecast, forecast_epoch, measure_windows
lazy from shardstream.inspection.shape_choices import ShapeChoice, compare_shape_choices
lazy from shardstream.plan.updates import MAX_STRATA

_TARGET_BUSY_FRACTION = 0.95  # below this, the command suggests a flag


def plan(
    dataset: Definition,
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
    as_json: AsJson = False,
) -> None:
    """Forecast an epoch. Reads the index, and two windows for each choice of batch shape.

    Example: shardstream plan corpus/ --max-tokens 4096 --world-size 8 --workers 2
    """
    definition = load_definition(dataset)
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
    reader = batching.open_batch_reader(inputs, padding_free)
    world_size = world_size or definition.world_size
    step_multiple = step_multiple or definition.step_multiple
    # Without workers, the main process reads a single lane.
    lane_count = max(workers, 1)
    measurements = measure_windows(reader)
    forecast = forecast_epoch(reader, measurements, world_size, lane_count, step_multiple)
    choices = compare_shape_choices(reader, measurements)
    options = reader.options
    advice = _suggest_balancing(
        forecast.busy_share, world_size, options.global_batches, options.balance
    )
    if as_json:
        report = {**asdict(forecast), "busy_advice": advice, "choices": list(map(asdict, choices))}
        print(json.dumps(report, indent=2))
    else:
        _print_forecast(forecast, world_size, advice)
        _print_choices(choices)


def _print_choices(choices: list[ShapeChoice]) -> None:
    print()
    rows = [("batch shape", "shapes  padding")]
    rows += [(choice.name, f"{choice.shapes:6,}  {choice.padding:7.1%}") for choice in choices]
    print_rows(rows)


def _print_forecast(forecast: Forecast, world_size: int, advice: str | None) -> None:
    samples = f"{forecast.samples:,}"
    if forecast.truncated or forecast.dropped:
        samples += f"; {forecast.truncated:,} truncated, {forecast.dropped:,} dropped"
    batches = "{least:,} to {most:,} samples, median {median:,}".format(**forecast.batch_samples)
    padding = f"{forecast.padding:.1%}, measured on {forecast.measured_samples:,} samples"
    busy_time = f"{forecast.busy_share:.1%} of the ranks' time"
    if advice:
        busy_time += f"; {advice}"
    memory = f"about {format_size(forecast.worker_memory_bytes)} a worker, above torch's own"
    rank_reads = f"{format_size(forecast.rank_bytes)} in {forecast.rank_requests:,} requests"
    total_reads = f"{forecast.copies:.2f} times the dataset, unless a cache is shared"
    print_rows(
        [
            ("steps", f"{forecast.steps:,} an epoch, on each of {world_size:,} rank(s)"),
            ("samples", samples),
            ("batches", batches),
            ("padding", padding),
            ("busy share", busy_time),
            ("windows", f"{forecast.windows:,}"),
            ("memory", memory),
            ("a rank reads", rank_reads),
            ("all ranks read", total_reads),
        ]
    )


def _suggest_balancing(
    busy_fraction: float, world_size: int, global_batches: int | None, balance: bool
) -> str | None:
    """Return advice on raising `busy_fraction`, or None if it is high enough."""
    if busy_fraction >= _TARGET_BUSY_FRACTION:
        return None
    # An update of this size gives every rank one batch from each length stratum.
    balanced_size = MAX_STRATA * world_size
    if global_batches and global_batches % balanced_size:
        return f"to raise it, make --global-batches a multiple of {balanced_size}"
    if global_batches or balance:
        return "to raise it, an epoch or a window (--window-bytes) needs more batches"
    return f"to raise it, pass --global-batches {balanced_size} or, with no accumulation, --balance"
