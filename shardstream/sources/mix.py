"""`Mix`: how many samples an epoch takes from each of several sources."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from shardstream.errors import OptionError, check_choice, validate_int
from shardstream.sources.source import Source, Tag

Weights = Mapping[str, float]
# Explicit weights, or a temperature.
Weighting = Weights | float


class SourceSize(NamedTuple):
    """The size of a source, counting only the samples that the batching options keep."""

    samples: int
    tokens: int | Fraction = 0  # counted only if `Mix.uses_unit("tokens")`
    loss_tokens: int | Fraction = 0  # likewise


@dataclass(frozen=True)
class Mix:
    """A source for `ShardDataset` that samples from several sources in fixed proportions.

    At the end of any epoch, the use counts of the samples of one source differ by at most one.

    Args:
        sources: Maps a name to anything that `ShardDataset` accepts, including another `Mix`.
        weights: Maps each source's name to its relative weight, on any scale.
        temperature: Instead of `weights`, weight each source by `size ** (1 / temperature)`.
            The default is 1.
        by: Whether weights and sizes count "samples", "tokens" or "loss_tokens". The last are those
            of `batch.num_tokens`: the tokens that are learned, after masks and truncation.
        schedule: Maps an epoch to the weights, or the temperature, from that epoch on.
        epoch_samples: The number of samples in the first epoch. The default is the total size of
            the sources.
        tags: Maps a source's name to its `Source.tags`.
        one_source_per_batch: Fill each batch from a single source, as a contrastive loss may need.
    """

    sources: Mapping[str, Any]
    _: KW_ONLY
    weights: Weights | None = None
    temperature: float | None = None
    by: Literal["samples", "tokens", "loss_tokens"] = "samples"
    schedule: Mapping[int, Weighting] = field(default_factory=dict)
    epoch_samples: int | None = None
    tags: Mapping[str, Mapping[str, Tag]] = field(default_factory=dict)
    one_source_per_batch: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.sources, Mapping) and self.sources):
            raise OptionError('A Mix takes sources by name, as in Mix({"de": url, "is": url}).')
        object.__setattr__(self, "sources", dict(self.sources))
        if self.weights is not None and self.temperature is not None:
            raise OptionError("Give a Mix weights or a temperature, not both.")
        check_choice("by", self.by, ("samples", "tokens", "loss_tokens"))
        if self.epoch_samples is not None:
            validate_int("epoch_samples", self.epoch_samples, 1, 2**34)
        if self.tags is None:
            object.__setattr__(self, "tags", {})
        if not isinstance(self.tags, Mapping) or self.tags.keys() - self.sources.keys():
            raise self._make_names_error("tags", self.tags)
        if self.weights is not None:
            object.__setattr__(self, "weights", self._validate_weights(self.weights))
        if self.temperature is not None:
            _validate_temperature(self.temperature)
        object.__setattr__(self, "schedule", self._validate_schedule())

        is_set_inside = any(mix.one_source_per_batch for mix in self._iter_mixes())
        if is_set_inside and not self.one_source_per_batch:
            raise OptionError("Give one_source_per_batch to the outermost Mix.")
        names = [name for name, _ in self.iter_leaves()]
        if len(set(names)) < len(names):
            raise OptionError(f"Two sources of a Mix have one name: {names!r:.200}. Rename one.")

    def _make_names_error(self, option: str, value: object) -> OptionError:
        return OptionError(
            f"{option} is {value!r:.200}, but the sources are {list(self.sources)!r:.200}. "
            f"Give {option} by the sources' names."
        )

    def _validate_weights(self, weights: Any) -> Weights:
        """Return `weights` as floats, in the order of `sources`."""
        if not isinstance(weights, Mapping) or weights.keys() != self.sources.keys():
            raise self._make_names_error("weights", weights)
        values = weights.values()
        are_valid = all(_is_number_from(value, 0) and math.isfinite(value) for value in values)
        if not (are_valid and any(values)):
            raise OptionError(f"weights must be 0 or more, and not all 0, got {weights!r:.200}.")
        return {name: float(weights[name]) for name in self.sources}

    def _validate_schedule(self) -> dict[int, Weighting]:
        """Return `schedule` with plain values, in the order of its epochs."""
        if not isinstance(self.schedule, Mapping | None):
            raise OptionError(
                'schedule must map epochs to weights, as in schedule={4: {"a": 9, "b": 1}}, got '
                f"{self.schedule!r:.200}."
            )
        # `weights` or `temperature` already defines epoch 0.
        min_epoch = 0 if self.weights is None and self.temperature is None else 1
        schedule: dict[int, Weighting] = {}
        for key, weighting in (self.schedule or {}).items():
            epoch = validate_int("An epoch of the schedule", key, min_epoch)
            if isinstance(weighting, Mapping):
                schedule[epoch] = self._validate_weights(weighting)
            else:
                schedule[epoch] = _validate_temperature(weighting)
        return dict(sorted(schedule.items()))

    def _iter_mixes(self) -> Iterator[Mix]:
        """Yield this mix and all mixes that are nested in it."""
        yield self
        for source in self.sources.values():
            if isinstance(source, Mix):
                yield from source._iter_mixes()

    def iter_leaves(self) -> Iterator[tuple[str, Any]]:
        """Yield the name of each source that is no mix, and that source with its tags applied.

        The leaves of a nested mix are named `outer/inner`.
        """
        for name, source in self.sources.items():
            leaves = [(name, source)]
            if isinstance(source, Mix):
                leaves = [(f"{name}/{inner}", leaf) for inner, leaf in source.iter_leaves()]
            for path, leaf in leaves:
                if name in self.tags:
                    leaf = Source(leaf, tags=self.tags[name])
                yield path, leaf

    def uses_unit(self, unit: str) -> bool:
        """Return whether `by` is `unit` in this mix or in a nested one."""
        return any(mix.by == unit for mix in self._iter_mixes())

    def find_first_epochs(self) -> list[float]:
        """Return the first epoch in which each leaf has a share, or infinity if there is none."""
        sizes = [SourceSize(1, 1, 1) for _ in self.iter_leaves()]
        first_epochs = [math.inf] * len(sizes)
        for epoch in reversed(self.phases):
            for index, share in enumerate(self.compute_shares(sizes, epoch)[0]):
                if share:
                    first_epochs[index] = epoch
        return first_epochs

    def keep_first_leaves(self, leaf_count: int, epoch_count: int) -> Mix:
        """Return the mix of the first `leaf_count` leaves, for the first `epoch_count` epochs.

        The other leaves must have no share in those epochs.
        """
        sources = {}
        for name, source in self.sources.items():
            if leaf_count <= 0:
                break
            if isinstance(source, Mix):
                sources[name] = source.keep_first_leaves(leaf_count, epoch_count)
                leaf_count -= len(list(source.iter_leaves()))
            else:
                sources[name] = source
                leaf_count -= 1
        if leaf_count >= 0 and len(sources) == len(self.sources):
            return self

        def select_weights(weighting: Any) -> Any:
            if not isinstance(weighting, Mapping):
                return weighting
            return {name: value for name, value in weighting.items() if name in sources}

        first_source, *other_sources = sources.values()
        if isinstance(first_source, Mix) and not other_sources and len(self.sources) > 1:
            # A temperature gives every source a share, so such a mix is nested to add a source.
            return replace(
                first_source,
                epoch_samples=self.epoch_samples or first_source.epoch_samples,
                one_source_per_batch=self.one_source_per_batch,
            )
        schedule = {
            epoch: select_weights(weighting)
            for epoch, weighting in self.schedule.items()
            if epoch < epoch_count
        }
        weights = select_weights(self.weights)
        tags = select_weights(self.tags)
        return replace(self, sources=sources, weights=weights, schedule=schedule, tags=tags)

    @property
    def phases(self) -> list[int]:
        """Epoch 0, and each epoch at which this mix or a nested one changes its weights."""
        epochs = {0}
        for mix in self._iter_mixes():
            epochs.update(mix.schedule)
        return sorted(epochs)

    def compute_shares(self, sizes: Sequence[SourceSize], epoch: int) -> tuple[list[Fraction], int]:
        """Return each leaf's fraction of the samples of `epoch`, and the default sample count.

        `sizes` has the size of each leaf, in the order of `iter_leaves`.
        """
        weighting = self._get_weighting(epoch)
        # For each direct source: its size, and the fractions of its leaves within it.
        source_sizes = []
        inner_shares = []
        first_leaf = 0
        for name, source in self.sources.items():
            leaf_count = len(list(source.iter_leaves())) if isinstance(source, Mix) else 1
            leaf_sizes = sizes[first_leaf : first_leaf + leaf_count]
            first_leaf += leaf_count
            if isinstance(weighting, Mapping) and not weighting[name]:
                leaf_shares = [Fraction(0)] * leaf_count
                size = SourceSize(0)
            elif isinstance(source, Mix):
                leaf_shares, sample_count = source.compute_shares(leaf_sizes, epoch)
                # A nested mix counts as one source, with the mean sample length of its mixture.
                tokens = Fraction(0)
                loss_tokens = Fraction(0)
                for share, leaf_size in zip(leaf_shares, leaf_sizes, strict=True):
                    if share:
                        pass_count = share * sample_count / leaf_size.samples
                        tokens += pass_count * leaf_size.tokens
                        loss_tokens += pass_count * leaf_size.loss_tokens
                size = SourceSize(sample_count, tokens, loss_tokens)
            elif leaf_sizes[0].samples:
                leaf_shares = [Fraction(1)]
                size = leaf_sizes[0]
            else:
                raise OptionError(f"Every sample of {name!r} is dropped. Raise max_length.")
            if self.by == "loss_tokens" and size.samples and not size.loss_tokens:
                raise OptionError(
                    f'{name!r} has no token to learn, so by="loss_tokens" cannot give it a share. '
                    "Check its masks, or give it the weight 0."
                )
            source_sizes.append(size)
            inner_shares.append(leaf_shares)

        weights = self._compute_sample_weights(weighting, source_sizes)
        total_weight = sum(weights)
        shares = []
        for leaf_shares, weight in zip(inner_shares, weights, strict=True):
            shares += [share * weight / total_weight for share in leaf_shares]
        return shares, self.epoch_samples or sum(size.samples for size in source_sizes)

    def _get_weighting(self, epoch: int) -> Weighting:
        weighting = self.weights or self.temperature or 1
        # The schedule is sorted, so the last entry that has started wins.
        for first_epoch, scheduled in self.schedule.items():
            if first_epoch <= epoch:
                weighting = scheduled
        return weighting

    def _compute_sample_weights(
        self, weighting: Weighting, sizes: Sequence[SourceSize]
    ) -> list[Fraction]:
        """Return the weight of each direct source, converted from the unit `by` to samples."""
        if self.by == "tokens":
            amounts = [Fraction(max(size.tokens, 1)) for size in sizes]
        elif self.by == "loss_tokens":
            amounts = [Fraction(size.loss_tokens) for size in sizes]
        else:
            amounts = [Fraction(size.samples) for size in sizes]

        if isinstance(weighting, Mapping):
            weights = [Fraction(weight) for weight in weighting.values()]
        elif weighting == 1:
            weights = amounts
        else:
            max_amount = max(amounts)
            powers = [float(amount / max_amount) ** (1 / weighting) for amount in amounts]
            # Rounded, because the last bit of a power differs between machines.
            weights = [Fraction(float(f"{power:.9e}")) for power in powers]

        sample_weights = []
        for weight, size, amount in zip(weights, sizes, amounts, strict=True):
            # A source with the weight 0 has the amount 0.
            if weight:
                weight = weight * size.samples / amount
            sample_weights.append(weight)
        return sample_weights

    def compute_counts(self, shares: Sequence[Fraction], total: int) -> list[int]:
        """Return `apportion_total(shares, total)`. Raise if a positive share rounds to 0."""
        counts = apportion_total(shares, total)
        for (name, _), share, count in zip(self.iter_leaves(), shares, counts, strict=True):
            if share and not count:
                unit = "sample or batch" if self.one_source_per_batch else "sample"
                raise OptionError(
                    f"The share of {name!r} is less than one {unit} of {total:,}, so it would "
                    "never be used. Raise its weight or epoch_samples, or leave it out."
                )
        return counts

    def describe(self, epochs: int) -> list[Any]:
        """Return the options that determine the counts of the first `epochs` epochs, as JSON.

        Saved states identify a mix by this value, so its structure must not change.
        """
        weights = self.weights and list(self.weights.values())
        options: list[Any] = [weights, float(self.temperature or 1), int(self.epoch_samples or 0)]
        # Entries for later epochs are left out, so that a user can still edit them.
        schedule = []
        for epoch, weighting in self.schedule.items():
            if epoch < epochs:
                value = list(weighting.values()) if isinstance(weighting, Mapping) else weighting
                schedule.append([epoch, value])
        nested = [
            isinstance(source, Mix) and source.describe(epochs) for source in self.sources.values()
        ]
        if self.by != "samples" or schedule or any(nested):
            options += [self.by, schedule, nested]
        return options


def apportion_total(shares: Sequence[Fraction], total: int) -> list[int]:
    """Return integers in proportion to `shares` that sum to `total`, by largest remainder."""
    quotas = [share * total for share in shares]
    counts = [int(quota) for quota in quotas]
    # The sort is stable, so the first of equal remainders rounds up.
    by_remainder = sorted(range(len(counts)), key=lambda index: counts[index] - quotas[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


def _validate_temperature(value: Any) -> float:
    if not _is_number_from(value, 0.01):
        raise OptionError(f"temperature must be 0.01 or more, got {value!r}.")
    return float(value)


def _is_number_from(value: object, min_value: float) -> bool:
    return isinstance(value, numbers.Real) and float(value) >= min_value
