"""Resuming a mix to which sources have been added since its state was saved."""

from dataclasses import replace
from itertools import islice

from shardstream.errors import OptionError
from shardstream.plan.cursor import Cursor
from shardstream.read.reader import DatasetReader
from shardstream.read.resolving import ReaderInputs


def find_saved_inputs(reader: DatasetReader, cursor: Cursor) -> ReaderInputs | None:
    """Return the inputs of `reader` without the sources that the state of `cursor` lacks.

    A state has a block count for each dataset, so it shows how many of the first sources it had.
    The state is then checked against those alone, and finishes its epoch with them.

    Returns:
        None if no source was added, or if an added one has a share in an epoch that has begun.
    """
    inputs = reader.inputs
    member_sources = reader.data.member_sources
    member_count = len(cursor.blocks or ())
    if not (inputs.mix and 0 < member_count < len(member_sources)):
        return None
    source_count = int(member_sources[member_count])
    if source_count == member_sources[member_count - 1]:
        # The dataset was added to a source's list, which changes that source.
        return None
    # The first weights determine the length of all epochs, so they count even before epoch 0.
    epoch_count = max(cursor.started_epoch_count, 1)
    if min(inputs.mix.find_first_epochs()[source_count:]) < epoch_count:
        return None
    try:
        mix = inputs.mix.keep_first_leaves(source_count, epoch_count)
    except OptionError:
        # The remaining weights of a nested mix are all 0, so no state can have had them.
        return None
    sources = dict(islice(inputs.sources.items(), source_count))
    return replace(inputs, mix=mix, sources=sources, augments=inputs.augments[:source_count])
