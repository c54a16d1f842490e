"""Detection and validation of stored loss masks."""

from collections.abc import Collection

from shardstream.errors import OptionError
from shardstream.format.block import get_first_one_key
from shardstream.format.lengths import Lengths
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, Schema


def has_loss_mask(schema: Schema, field_names: Collection[str | None]) -> bool:
    """Return whether `schema` has a `loss_mask` that may mark one of `field_names`.

    A mask that is stored beside `input_ids` marks that field alone.
    """
    if not schema.get(LOSS_MASK):
        return False
    return INPUT_IDS in field_names or not schema.get(INPUT_IDS)


def check_mask(mask_name: str, ids_name: str, lengths: Lengths) -> None:
    """Raise unless the field `mask_name` holds a 0 or a 1 for each id of the field `ids_name`."""
    # `lengths` has this key only for a field whose values are all 0 or 1.
    if (
        get_first_one_key(mask_name) not in lengths
        or (lengths[mask_name] != lengths[ids_name]).any()
    ):
        raise OptionError(
            f"{mask_name!r} is no mask for {ids_name!r}: it must hold a 0 or a 1 for each of its "
            "ids. Name another field, correct the samples, or pass mask=False to the layout."
        )
