"""Subword sampling: another segmentation of the stored ids, computed without their text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardstream.augment.base import Augment, BlockFunction, Fallback, SampleSeeds
from shardstream.augment.bpe_dropout import BpeDropout
from shardstream.augment.unigram import UnigramSampler
from shardstream.augment.words import WordSampler
from shardstream.errors import OptionError
from shardstream.format.block import Block
from shardstream.format.schema import LOSS_MASK, Field, Schema

_DEFAULT_ALPHA = 0.2
_DEFAULT_DROPOUT = 0.1
# Each redraw resamples a smaller fraction of the words, and the last one none, so a text that
# fits as it is stored always gets a segmentation that fits.
_MAX_REDRAW_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class SubwordSampling(Augment):
    """Draws another segmentation of the same text, by the dataset's Unigram or BPE tokenizer.

    Args:
        alpha: For Unigram, as in SentencePiece with `nbest_size=-1`. Lower is more varied.
            By default 0.2.
        dropout: For BPE: the probability that a merge is skipped. By default 0.1.
        fields: The token fields to resample. By default all that reach the model.
    """

    alpha: float | None = None
    dropout: float | None = None
    fields: Sequence[str] | None = None
    keeps_text_readable = False

    def __post_init__(self) -> None:
        if not (0 <= (self.alpha or 0) <= 100 and 0 <= (self.dropout or 0) <= 1):
            raise OptionError(f"{self} needs an alpha from 0 to 100, and a dropout from 0 to 1.")

    @property
    def fallback(self) -> Fallback:
        # The stored ids are one of the segmentations, and a better one than a truncated text.
        return Fallback(redraw_count=_MAX_REDRAW_COUNT, allows_stored=True, avoids_truncation=True)

    def bind(
        self,
        schema: Schema,
        used_names: Sequence[str],
        load_tokenizer: Callable[[Field], Any],
        cache: dict[Any, Any],
        max_length: int | None,
    ) -> BlockFunction:
        fields = {field.name: field for field in schema.token_fields if field.name in used_names}
        names = [self.fields] if isinstance(self.fields, str) else self.fields or list(fields)
        # A stored mask has one value for each id, and would not match another segmentation.
        if LOSS_MASK in fields or not set(names) <= fields.keys():
            raise OptionError(
                f"{self} needs token fields with no loss mask, and the model gets "
                f"{list(used_names)}."
            )
        samplers = {}
        for name in names:
            # Building a sampler is slow, so fields with the same tokenizer share one.
            key = (self.alpha, self.dropout, fields[name].tokenizer)
            if key not in cache:
                cache[key] = self._create_sampler(load_tokenizer(fields[name]))
            samplers[name] = cache[key]
        return partial(_resample_block, samplers)

    def _create_sampler(self, tokenizer: Any) -> WordSampler:
        model = tokenizer.get_subword_model()
        if not model or not (model.scores or model.merges):
            raise OptionError(
                f"Subword sampling needs a Unigram or BPE model, and the dataset keeps none of "
                f"{tokenizer.name}. Write it with a SentencePiece model or a tokenizer.json."
            )
        if model.scores:
            if self.alpha is None and self.dropout is not None:
                raise OptionError(f"{tokenizer.name} is a Unigram model, so give it alpha: {self}.")
            alpha = _DEFAULT_ALPHA if self.alpha is None else self.alpha
            return UnigramSampler(model.pieces, model.scores, alpha)
        if self.dropout is None and self.alpha is not None:
            raise OptionError(f"{tokenizer.name} is a BPE model, so give it dropout: {self}.")
        return BpeDropout(model.merges, _DEFAULT_DROPOUT if self.dropout is None else self.dropout)


def _resample_block(samplers: Mapping[str, WordSampler], block: Block, seeds: SampleSeeds) -> Block:
    word_fraction = (1 - seeds.redraw_count / _MAX_REDRAW_COUNT) ** 2
    resampled = dict(block)
    for name, sampler in samplers.items():
        token_bits = seeds.compute_token_bits(name, block[name])
        resampled[name] = sampler.resample(block[name], token_bits, word_fraction)
    return resampled
