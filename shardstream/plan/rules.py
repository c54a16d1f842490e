"""The rules of ordering and selection that differ between state versions."""

from dataclasses import dataclass

from shardstream.plan.cursor import STATE_VERSION


@dataclass(frozen=True, kw_only=True)
class OrderRules:
    """Each default is the current rule. `read/legacy_orders.py` has those of earlier versions.

    Code reads them from `BatchingConfig.rules`, or in a stream from `Lane.rules`. They follow from
    a state's version, so a state does not record them.
    """

    # The version that has these rules, for the cursor of a dataset that a stream reads.
    state_version: int = STATE_VERSION
    # Packing also tries best fit, and takes whichever packer needs fewer rows.
    tries_best_fit: bool = True
    # In a stream or after augmentation, short samples are spread so that packing has one shape.
    limits_packed_samples: bool = True
    # A bi-encoder's batches are random, stay whole, and have no text twice in a step.
    plans_for_negatives: bool = True
    # After a change of topology, the batches that `drop_last` was to leave out are planned again.
    restores_dropped_batches: bool = True
    # Every layout applies a stored `loss_mask`, or raises.
    applies_loss_mask: bool = True
    # A layout rejects a schema whose batches would be wrong (`Layout.check_schema`).
    checks_schemas: bool = True
    # The length sample of an augmentation has blocks of every mean cost, not of every position.
    samples_trial_by_cost: bool = True
    # A preference's prompt is shortened for its own source's special tokens, not for the
    # maximum over all sources.
    shortens_prompts_by_source: bool = True
    # Causal layouts drop the answers whose KTO label is false.
    drops_undesirable: bool = True
    # A source that joins a mix later does not change which earlier ones go sample by sample.
    prefers_earlier_sources: bool = True
    # The batches of a large packed epoch are estimated, and not counted.
    estimates_batches: bool = True
    # A stream assigns remote files to lanes by their sizes, and not as if all were equal.
    measures_remote_files: bool = True
    # Each lane of an endless stream reads the next partition in each pass, and not its own again.
    rotates_endless_partitions: bool = True
    # A dataset that a stream's source function reads follows the stream's epoch.
    advances_nested_datasets: bool = True
    # A stream detects special tokens in given ids, and evaluates `where`, as a writer does.
    encodes_like_writer: bool = True
