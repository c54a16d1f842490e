"""Making `bi_encoder` batches equal to an embedding model's own preprocessing."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch.nn import functional

from shardstream.errors import OptionError, format_option
from shardstream.format.schema import Field
from shardstream.integrations.model.adapters import POOLED_MASK_KEY, count_feature_samples
from shardstream.integrations.model.description import DataDescription
from shardstream.integrations.model.segments import (
    compute_positions,
    compute_segment_ids,
    pad_segments,
)
from shardstream.layouts.bi_encoder import BiEncoder

type Ids = tuple[int, ...]

_TEXT = "Hello World, 42 Words"  # its capitals reveal a difference in lowercasing
_ADAPTER = "_shardstream_adapter"
_WEIGHTS = "shardstream_weights"


def adapt_embedding_inputs(model: Any, tokenizer: Any, data: DataDescription) -> None:
    """Hook a sentence-transformers model. For any other model, check the special tokens."""
    if not isinstance(data.layout, BiEncoder):
        return
    encoders = [
        module
        for module in model.modules()
        if hasattr(type(module), "auto_model") and module.tokenizer
    ]
    for encoder in encoders:
        _adapt_encoder(model, encoder, data)
    if encoders or tokenizer is None:
        return
    _, suffix = _find_affixes(tokenizer.encode(_TEXT), tokenizer)
    for text_field in data.fields:
        if text_field.suffix and not suffix:
            raise OptionError(
                f"The field {text_field.name!r} ends in the ids {text_field.suffix}, which the "
                "model's tokenizer does not add, so training and inference would differ. Set "
                "tokenizer.add_eos_token = True and pass that tokenizer, or use a "
                "SentenceTransformer, for which they are removed."
            )


def _adapt_encoder(model: Any, encoder: Any, data: DataDescription) -> None:
    ids = encoder.preprocess([_TEXT], max_length=2**16)["input_ids"][0].tolist()
    prefix, suffix = _find_affixes(ids, encoder.tokenizer)
    _check_normalization(encoder.tokenizer, data)
    adapter = getattr(encoder, _ADAPTER, None)
    if adapter is None:
        adapter = _InputAdapter(len(prefix), len(suffix))
        setattr(encoder, _ADAPTER, adapter)
        encoder.register_forward_pre_hook(adapter.adapt_ids)
        for module in model.modules():
            if hasattr(module, "include_prompt"):
                module.register_forward_pre_hook(adapter.mask_prompts)
                module.register_forward_hook(adapter.correct_weighted_mean)
    for text_field in data.fields:
        # Pretokenized ids already contain their special tokens.
        if not text_field.added_count:
            continue
        has_extra_eos = not suffix and text_field.suffix == (text_field.eos_id,)
        has_prefix = text_field.prefix[: len(prefix)] == prefix
        if not (has_prefix and (has_extra_eos or text_field.suffix == suffix)):
            raise OptionError(
                f"The field {text_field.name!r} has the ids {text_field.prefix} before each text "
                f"and {text_field.suffix} after it, but the model adds {prefix} and {suffix}. "
                "Write the dataset with the model's tokenizer, and without "
                f"{format_option('bos_id')} and {format_option('eos_id')}. "
                "For a model with a chat template, write the ids of model.preprocess(texts)."
            )
        if has_extra_eos:
            _check_max_length(encoder, data)
            adapter.extra_eos_ids.update(text_field.suffix)
        if len(text_field.prefix) > len(prefix):
            length = _get_prompt_length(model, encoder, text_field, prefix)
            adapter.prompt_lengths[text_field.prefix] = length


def _find_affixes(ids: list[int], tokenizer: Any) -> tuple[Ids, Ids]:
    """Return the ids before and after those of `_TEXT`."""
    text_ids = tokenizer.encode(_TEXT, add_special_tokens=False)
    for start in range(len(ids) - len(text_ids) + 1):
        if ids[start : start + len(text_ids)] == text_ids:
            return tuple(ids[:start]), tuple(ids[start + len(text_ids) :])
    raise OptionError(
        f"The model preprocesses {_TEXT!r} as {ids}, which does not contain its tokens "
        f"{text_ids}. Train it with the trainer of sentence-transformers."
    )


def _check_normalization(tokenizer: Any, data: DataDescription) -> None:
    expected = tokenizer.encode(_TEXT, add_special_tokens=False)
    for stored in data.tokenizers.values():
        if stored.kind == "vocabulary":  # its splitter is not stored
            continue
        actual = stored.encode(pa.array([_TEXT])).values.tolist()
        if actual != expected:
            raise OptionError(
                f"The dataset's tokenizer encodes {_TEXT!r} as {actual}, and the model's as "
                f"{expected}, for example because of do_lower_case. Write the dataset with "
                "Writer(url, tokenizer=model.tokenizer)."
            )


def _check_max_length(encoder: Any, data: DataDescription) -> None:
    if data.max_length and data.max_length == encoder.max_seq_length:
        raise OptionError(
            f"max_length={data.max_length} counts an EOS that the model does not use, so long "
            "texts would lose one token more than under its max_seq_length. Leave out max_length, "
            f"or pass max_length={data.max_length + 1}."
        )


def _get_prompt_length(model: Any, encoder: Any, text_field: Field, prefix: Ids) -> int:
    """Return the leading ids that `include_prompt=False` excludes from pooling."""
    # Under byte-level BPE, the model counts a prompt's trailing space as one more token.
    for prompt in getattr(model, "prompts", {}).values():
        ids = encoder.tokenizer.encode(prompt.rstrip(), add_special_tokens=False)
        if (*prefix, *ids) == text_field.prefix:
            return int(encoder.preprocess([_TEXT], prompt=prompt).get("prompt_length", 0))
    return len(text_field.prefix)


@dataclass
class _InputAdapter:
    """Forward hooks. They skip the features of `model.preprocess`, which have a modality."""

    prefix_length: int
    suffix_length: int
    extra_eos_ids: set[int] = field(default_factory=set)
    prompt_lengths: dict[Ids, int] = field(default_factory=dict)  # by the ids that start a row

    def adapt_ids(self, encoder: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Remove an EOS that the model does not add, and truncate to its `max_seq_length`."""
        features = arguments[0]
        if "modality" in features:
            return None
        if "cu_seq_lens_q" in features:
            return self._adapt_segments(encoder, features), *arguments[1:]
        if "attention_mask" not in features:
            return None
        ids = features["input_ids"]
        is_kept = features["attention_mask"].bool()
        width = min(ids.shape[1], encoder.max_seq_length or ids.shape[1])
        if width == ids.shape[1] and not self.extra_eos_ids:
            return None
        positions = is_kept.cumsum(1)  # from 1
        is_last = positions == is_kept.sum(1, keepdim=True)
        for eos_id in self.extra_eos_ids:
            is_kept = is_kept & ~(is_last & (ids == eos_id))
        # A long row keeps its head and its tail, so both special token affixes survive.
        head_length = self._get_head_length(encoder, width)
        tail_start = is_kept.sum(1, keepdim=True) - (width - head_length)
        is_kept = is_kept & ((positions <= head_length) | (positions > tail_start))
        # A stable sort moves the kept tokens to the side opposite the padding.
        if encoder.tokenizer.padding_side == "left":
            order = is_kept.int().argsort(dim=1, stable=True)[:, -width:]
        else:
            order = (~is_kept).int().argsort(dim=1, stable=True)[:, :width]
        # A copy, because a cached loss passes the same features twice.
        adapted = {**features, "input_ids": ids.gather(1, order)}
        adapted["attention_mask"] = is_kept.gather(1, order).long()
        return adapted, *arguments[1:]

    def _get_head_length(self, encoder: Any, width: int) -> int:
        if encoder.tokenizer.truncation_side == "left":
            return self.prefix_length
        return width - self.suffix_length

    def _adapt_segments(self, encoder: Any, features: dict[str, Any]) -> dict[str, Any]:
        """Do the same for a padding-free batch, in which the removed tokens become padding."""
        max_length = features["max_length_q"]
        width = min(max_length, encoder.max_seq_length or max_length)
        if width == max_length and not self.extra_eos_ids:
            return dict(features)
        ids = features["input_ids"][0]
        token_count = len(ids)
        sample_count = count_feature_samples(features)
        old_starts = features["cu_seq_lens_q"][:sample_count]
        old_ends = features["cu_seq_lens_q"][1 : sample_count + 1]
        old_lengths = old_ends - old_starts
        last_ids = ids[(old_ends - 1).clamp(min=0)]
        for eos_id in self.extra_eos_ids:
            old_lengths = (old_lengths - (last_ids == eos_id).int()).clamp(min=0)
        lengths = old_lengths.clamp(max=width)

        # Padding segments of at most `width` follow the samples.
        padding_lengths = lengths.new_full((token_count // width + 1,), width)
        ends = torch.cat([lengths, padding_lengths]).cumsum(0).clamp(max=token_count)
        bounds = functional.pad(ends, (1, 0)).int()
        positions = compute_positions(bounds, token_count)
        samples = compute_segment_ids(bounds, token_count).clamp(max=sample_count - 1)
        is_tail = positions >= self._get_head_length(encoder, width)
        skipped_counts = torch.where(is_tail, (old_lengths - lengths)[samples], 0)
        indices = (old_starts[samples] + positions + skipped_counts).clamp(max=token_count - 1)
        return {
            **features,
            "input_ids": ids[indices][None],
            "position_ids": positions[None],
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": width,
            "max_length_k": width,
        }

    def mask_prompts(self, pooling: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Exclude each row's prompt from pooling. In a mix, the rows have different prompts."""
        features = arguments[0]
        if pooling.include_prompt or "modality" in features or "input_ids" not in features:
            return None
        ids = features["input_ids"]
        if "cu_seq_lens_q" not in features:
            mask = features["attention_mask"]
            positions = mask.cumsum(1)
            mask = mask * (positions > self._match_prompts(ids, mask))
            return {**features, "attention_mask": mask, _WEIGHTS: mask * positions}, *arguments[1:]
        bounds = features["cu_seq_lens_q"]
        width = max([1] + [len(prompt) for prompt in self.prompt_lengths])
        heads = pad_segments(ids[0], bounds, width, -1)
        lengths = self._match_prompts(heads, heads >= 0)[:, 0]
        segment_ids = compute_segment_ids(bounds, ids.shape[1])
        is_pooled = features["position_ids"][0] >= lengths[segment_ids]
        return {**features, POOLED_MASK_KEY: is_pooled}, *arguments[1:]

    def correct_weighted_mean(self, pooling: Any, arguments: Any, features: dict[str, Any]) -> None:
        """Count a prompt in the positions of "weightedmean", which takes its mask for padding."""
        weights = features.pop(_WEIGHTS, None)
        modes = getattr(pooling, "pooling_mode", ())
        if isinstance(modes, str):
            modes = (modes,)
        if weights is None or "weightedmean" not in modes:
            return
        weights = weights[:, :, None].float()
        means = (features["token_embeddings"] * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        vectors = list(features["sentence_embedding"].chunk(len(modes), 1))
        vectors[modes.index("weightedmean")] = means.to(vectors[0].dtype)
        features["sentence_embedding"] = torch.cat(vectors, 1)

    def _match_prompts(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Return a column with the number of tokens to exclude from each padded row."""
        positions = mask.cumsum(1)  # from 1
        lengths = torch.zeros_like(positions[:, :1])
        # If several prompts match a row, the longest is applied last.
        for prompt in sorted(self.prompt_lengths, key=len):
            # A tensor made from `prompt` would be a copy from the host, in every CUDA graph replay.
            expected = torch.full_like(ids, -1)
            for position, token_id in enumerate(prompt, 1):
                expected = expected.masked_fill(positions == position, token_id)
            is_equal = (ids == expected) & mask.bool()
            has_prompt = is_equal.sum(1, keepdim=True) == len(prompt)
            lengths = lengths.masked_fill(has_prompt, self.prompt_lengths[prompt])
        return lengths
