"""Replacements for the `forward` of modules, which handle padding-free batches and pass on others.

PEFT and sentence-transformers call `forward` directly, so hooks would not run. The adapters are
objects, not closures, so that a model can be copied and pickled.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardstream.errors import OptionError
from shardstream.format.schema import IGNORE_INDEX
from shardstream.integrations.model.attention import (
    PLACEHOLDER_SHAPE,
    PLAN_KEY,
    list_attention_layers,
)
from shardstream.integrations.model.segments import (
    AttentionPlan,
    Segments,
    compute_positions,
    compute_segment_ids,
    count_in_segments,
    make_segments,
    pad_segments,
    pool_segments,
    split_shared_prompts,
)

POOLED_MASK_KEY = "shardstream_pooled_mask"
_CLASSIFIED_IDS_KEY = "shardstream_classified_ids"
_ROUTER_MASK_KEY = "shardstream_has_router_mask"
_ADAPTER_ATTRIBUTE = "_shardstream_forward"
_ACCELERATE_FORWARD = "_original_forward"  # what Accelerate restores when it removes autocast


class ForwardAdapter:
    """The base class, which stands in for the `forward` that `module` has now."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.instance_forward: Callable[..., Any] | None = vars(module).get("forward")
        self.unwrapped: ForwardAdapter | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate` and Trainer inspect the signature of `forward`, which follows this."""
        return self.unwrapped or self.instance_forward or self._bind_class_forward()

    def _bind_class_forward(self) -> Callable[..., Any]:
        return MethodType(type(self.module).forward, self.module)

    def run_stock(self, *arguments: Any, **keywords: Any) -> Any:
        if self.instance_forward is None:
            return type(self.module).forward(self.module, *arguments, **keywords)
        return self.instance_forward(*arguments, **keywords)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run_stock(*arguments, **keywords)


def install_adapter[A: ForwardAdapter](
    module: Any, make_adapter: Callable[[Any], A], undo: ExitStack
) -> A:
    """Replace `module.forward` unless it has an adapter, and add the reverse step to `undo`."""
    adapter: A | None = vars(module).get(_ADAPTER_ATTRIBUTE)
    if adapter is not None:
        return adapter
    adapter = make_adapter(module)
    if _ACCELERATE_FORWARD in vars(module):
        adapter.unwrapped = make_adapter(module)
        adapter.unwrapped.instance_forward = vars(module)[_ACCELERATE_FORWARD]
        set_attribute(module, _ACCELERATE_FORWARD, adapter.unwrapped, undo)
    set_attribute(module, _ADAPTER_ATTRIBUTE, adapter, undo)
    set_attribute(module, "forward", adapter, undo)
    return adapter


def set_attribute(module: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(module):
        undo.callback(setattr, module, name, vars(module)[name])
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


class PositionAdapter(ForwardAdapter):
    """For `embed_positions` of BART and its relatives, to which no `position_ids` can be passed."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        # The position ids and the segments, while the stack runs on a padding-free batch.
        self.batch: tuple[Tensor, Segments] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.batch is None:
            return self.run_stock(*arguments, **keywords)
        position_ids, segments = self.batch
        # Embed one sample of the maximum length, and index the result.
        length = segments.max_length
        if isinstance(self.module, torch.nn.Embedding):  # M2M100's table grows instead
            length = min(length, self.module.num_embeddings - getattr(self.module, "offset", 0))
        sample: Any = (1, length)
        padding_id = _get_skipped_id(self.module)
        if isinstance(arguments[0], Tensor):  # Marian takes a shape
            sample = position_ids.new_full(sample, (padding_id or 0) + 1)
        table = self.run_stock(sample).reshape(length, -1)
        if padding_id is None:
            return functional.embedding(position_ids, table)
        counts = _count_positions(arguments[0], padding_id, segments)
        return functional.embedding(counts, functional.pad(table, (0, 0, 1, 0)))


def _get_skipped_id(embeddings: Any) -> int | None:
    """Return the pad id of RoBERTa or M2M100, whose positions count the other tokens."""
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        return int(embeddings.padding_idx)
    return None


def _count_positions(input_ids: Tensor, padding_id: int, segments: Segments) -> Tensor:
    """Return positions from 1 in each segment, and 0 for `padding_id`."""
    is_counted = input_ids.flatten() != padding_id
    counts = count_in_segments(is_counted, segments.bounds)
    return torch.where(is_counted, counts, 0).view_as(input_ids)


class StackAdapter(ForwardAdapter):
    """For an encoder or a decoder: turns the batch's keys into a plan for its attention layers."""

    def __init__(self, module: Any, positions: PositionAdapter | None) -> None:
        super().__init__(module)
        self.positions = positions
        parameters = inspect.signature(type(module).forward).parameters
        self.takes_position_ids = "position_ids" in parameters
        self.takes_use_cache = "use_cache" in parameters
        self.skipped_id = _get_skipped_id(getattr(module, "embeddings", None))
        layers = list_attention_layers(module)
        self.is_causal = any(getattr(layer, "is_causal", False) for layer in layers)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords.pop(_ROUTER_MASK_KEY, False):
            del keywords["attention_mask"]
        if keywords.get("cu_seq_lens_q") is None or self._is_for_flash_attention(keywords):
            return self.run_stock(*arguments, **keywords)
        if len(arguments) > 1:
            raise OptionError("Pass a padding-free batch by keyword, as in model(**batch).")
        if arguments:
            keywords["input_ids"] = arguments[0]
        classified_ids = keywords.pop(_CLASSIFIED_IDS_KEY, None)
        if classified_ids is not None:
            keywords["input_ids"] = classified_ids
        return_dict = keywords.pop("return_dict", None)

        plan = self._make_plan(keywords)
        output = self._run_plan(plan, keywords)
        sample_count = len(keywords.get("sample_mask", plan.segments.bounds[1:]))
        if getattr(output, "pooler_output", None) is not None:
            output.pooler_output = self._run_pooler(output.last_hidden_state, plan, sample_count)
        if classified_ids is not None:
            output.last_hidden_state = self._pool_for_classifier(
                output.last_hidden_state, classified_ids, plan, sample_count
            )
        if return_dict is None:
            return_dict = self.module.config.return_dict
        return output if return_dict else output.to_tuple()

    def _is_for_flash_attention(self, keywords: dict[str, Any]) -> bool:
        """The FlashAttention package takes packed rows, which sentence-transformers also makes."""
        is_packed = "seq_idx" in keywords and "prompt_ends" not in keywords
        return is_packed and "flash" in str(self.module.config._attn_implementation)

    def _make_plan(self, keywords: dict[str, Any]) -> AttentionPlan:
        mask = keywords.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            raise OptionError("A batch with cu_seq_lens_q must have no attention_mask.")
        inputs = keywords.get("input_ids")
        if inputs is None:
            inputs = keywords["inputs_embeds"]
        source_states = keywords.get("encoder_hidden_states")
        if source_states is not None:
            source = _read_segments(keywords, "", source_states)
            return AttentionPlan(_read_segments(keywords, "decoder_", inputs), source)
        segments = _read_segments(keywords, "", inputs)
        if "prompt_ends" not in keywords:
            return AttentionPlan(segments)
        shared = split_shared_prompts(segments, keywords["prompt_ends"], keywords["chosen_ends"])
        return AttentionPlan(segments, shared_prompts=shared)

    def _run_plan(self, plan: AttentionPlan, keywords: dict[str, Any]) -> Any:
        segments = plan.segments
        position_ids = keywords.pop("position_ids", None)
        placeholder = segments.bounds.new_ones(PLACEHOLDER_SHAPE, dtype=torch.bool)
        keywords["attention_mask"] = placeholder
        if plan.source is not None:
            position_ids = keywords.get("decoder_position_ids", position_ids)
            keywords["encoder_attention_mask"] = placeholder
        if position_ids is None or position_ids.shape[-1] != segments.row_width:
            raise OptionError("A padding-free batch needs position_ids for all of its tokens.")
        if self.skipped_id is not None:
            counts = _count_positions(keywords["input_ids"], self.skipped_id, segments)
            position_ids = counts + self.skipped_id
        input_ids = keywords.get("input_ids")
        position_limit = getattr(self.module.config, "max_position_embeddings", None)
        max_position = segments.max_length + (self.skipped_id or 0)
        if position_limit and max_position >= position_limit and input_ids is not None:
            position_ids = _clamp_padding(position_ids, input_ids, segments, position_limit)
        if self.takes_position_ids:
            keywords["position_ids"] = position_ids
        if self.takes_use_cache:
            keywords["use_cache"] = False
        keywords[PLAN_KEY] = plan
        if self.positions is None:
            return self.run_stock(**keywords, return_dict=True)
        self.positions.batch = (position_ids, segments)
        try:
            return self.run_stock(**keywords, return_dict=True)
        finally:
            self.positions.batch = None

    def _run_pooler(self, states: Tensor, plan: AttentionPlan, sample_count: int) -> Any:
        first_states = pool_segments(states[0], plan.segments.bounds, sample_count, "cls")
        if hasattr(self.module, "pooler_activation"):  # ALBERT
            return self.module.pooler_activation(self.module.pooler(first_states))
        return self.module.pooler(first_states[:, None])

    def _pool_for_classifier(
        self, states: Tensor, input_ids: Tensor, plan: AttentionPlan, sample_count: int
    ) -> Tensor:
        """Return [samples, 1, hidden], which the head's own pooling leaves unchanged."""
        config = self.module.config
        mode = getattr(config, "classifier_pooling", "cls")
        is_pooled = None
        if self.is_causal:
            mode = "lasttoken"
            if config.pad_token_id is not None:
                is_pooled = input_ids[0] != config.pad_token_id
        bounds = plan.segments.bounds
        return pool_segments(states[0], bounds, sample_count, mode, is_pooled)[:, None]


def _clamp_padding(position_ids: Tensor, ids: Tensor, segments: Segments, limit: int) -> Tensor:
    """Keep the positions of padding below `limit`, which `max_length`, an upper bound, can exceed.

    A padding segment repeats one id, except that a decoder's may begin with its start token.
    """
    ids = ids.flatten()
    is_padding = count_in_segments(ids != ids.roll(1), segments.bounds) <= 2
    clamped_ids = position_ids.clamp(max=limit - 1)
    return torch.where(is_padding.view(segments.row_count, -1), clamped_ids, position_ids)


def _read_segments(keywords: dict[str, Any], prefix: str, inputs: Tensor) -> Segments:
    bounds = keywords.get(f"{prefix}cu_seq_lens_q")
    max_length = keywords.get(f"{prefix}max_length_q")
    if bounds is None or max_length is None:
        raise OptionError(
            f"The padding-free batch lacks {prefix}cu_seq_lens_q or {prefix}max_length_q. Pass all "
            "of its keys to the model. For generate, use padded batches."
        )
    return make_segments(bounds, max_length, inputs.shape[0], inputs.shape[1])


class Seq2SeqAdapter(ForwardAdapter):
    """For an encoder-decoder model, which would shift `labels` from one sample into the next."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        labels = keywords.get("labels")
        has_inputs = (
            keywords.get("decoder_input_ids") is not None
            or keywords.get("decoder_inputs_embeds") is not None
        )
        if keywords.get("cu_seq_lens_q") is not None and labels is not None and not has_inputs:
            segments = _read_segments(keywords, "decoder_", labels)
            keywords["decoder_input_ids"] = shift_labels(self.module, labels, segments)
        return self.run_stock(*arguments, **keywords)


def shift_label_rows(model: Any, labels: Tensor) -> Any:
    """Return the `decoder_input_ids` that `model` derives from `labels` of one sample a row."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    ids = functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return ids.masked_fill(ids == IGNORE_INDEX, model.config.pad_token_id)


def shift_labels(model: Any, labels: Tensor, segments: Segments) -> Tensor:
    """Return the `decoder_input_ids` that `model` would derive from each segment's labels."""
    padding_id = model.config.pad_token_id
    rows = pad_segments(labels[0], segments.bounds, segments.max_length, IGNORE_INDEX)
    # mBART starts with a row's last label, and fails on a row that has none.
    has_label = ((rows != IGNORE_INDEX) & (rows != padding_id)).any(1, keepdim=True)
    rows = torch.where(has_label, rows, int(padding_id == 0))
    id_rows: Tensor = shift_label_rows(model, rows)
    segment_ids = compute_segment_ids(segments.bounds, segments.token_count)
    return id_rows[segment_ids, compute_positions(segments.bounds, segments.token_count)][None]


class RouterAdapter(ForwardAdapter):
    """For a mixture of experts, whose load-balancing loss finds padding by `attention_mask`."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        bounds = keywords.get("cu_seq_lens_q")
        labels = keywords.get("labels")
        if bounds is None or labels is None or keywords.get("attention_mask") is not None:
            return self.run_stock(*arguments, **keywords)
        # Every sample has a label, so the segments without one are padding.
        label_counts = count_in_segments(labels.flatten() != IGNORE_INDEX, bounds)
        last_tokens = bounds[compute_segment_ids(bounds, labels.numel()) + 1] - 1
        is_real = label_counts[last_tokens] > 0
        # The loss divides by the number of real tokens.
        keywords["attention_mask"] = (is_real | ~is_real.any()).view_as(labels)
        keywords[_ROUTER_MASK_KEY] = True
        return self.run_stock(*arguments, **keywords)


def restore_router_adapter(model: Any) -> None:
    """Put a `RouterAdapter` around a later replacement of `forward`, which may bypass the first."""
    for module in model.modules():
        adapter = vars(module).get(_ADAPTER_ATTRIBUTE)
        if isinstance(adapter, RouterAdapter) and module.forward is not adapter:
            module.forward = RouterAdapter(module)


class ClassifierAdapter(ForwardAdapter):
    """For a sequence classifier. Its head sees a batch of one pooled token for each sample."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("cu_seq_lens_q") is None:
            return self.run_stock(*arguments, **keywords)
        sample_mask = keywords.get("sample_mask")
        input_ids = keywords.get("input_ids")
        if sample_mask is None or input_ids is None:
            if "seq_idx" in keywords:  # not a batch of `Pair`
                return self.run_stock(*arguments, **keywords)
            raise OptionError("A classifier needs sample_mask and input_ids, passed by keyword.")
        labels = keywords.pop("labels", None)
        return_dict = keywords.pop("return_dict", None)
        keywords[_CLASSIFIED_IDS_KEY] = input_ids
        keywords["input_ids"] = input_ids.new_zeros((len(sample_mask), 1))
        output = self.run_stock(**keywords, return_dict=True)
        if labels is not None:
            loss = self._compute_loss(output.logits, labels, sample_mask)
            output = type(output)(loss=loss, **output)
        if return_dict is None:
            return_dict = self.module.config.return_dict
        return output if return_dict else output.to_tuple()

    def _compute_loss(self, logits: Tensor, labels: Tensor, sample_mask: Tensor) -> Tensor:
        """Return the loss of transformers' classifiers, as a mean over the real samples."""
        config = self.module.config
        problem_type = config.problem_type or _infer_problem_type(logits, labels)
        if not torch.compiler.is_compiling():  # a change would compile the model a second time
            config.problem_type = problem_type
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if problem_type == "single_label_classification":
            labels = labels.view(-1).masked_fill(~sample_mask, IGNORE_INDEX)
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            return loss / (labels != IGNORE_INDEX).sum().clamp(min=1)
        labels = labels.view_as(logits).to(logits.dtype)
        if problem_type == "regression":
            losses = functional.mse_loss(logits, labels, reduction="none")
        else:
            losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return torch.where(sample_mask, losses.mean(1), 0).sum() / sample_mask.sum().clamp(min=1)


def _infer_problem_type(logits: Tensor, labels: Tensor) -> str:
    if logits.shape[1] == 1:
        return "regression"
    if labels.is_floating_point():
        return "multi_label_classification"
    return "single_label_classification"


class PoolingAdapter(ForwardAdapter):
    """For the `Pooling` of sentence-transformers, whose own flattened path cannot be compiled."""

    def __call__(self, features: dict[str, Any], **keywords: Any) -> Any:
        if "cu_seq_lens_q" not in features or "modality" in features:
            return self.run_stock(features, **keywords)
        modes = self.module.pooling_mode
        if isinstance(modes, str):
            modes = (modes,)
        # With the bounds, the library would pad the tokens again for the modules that follow.
        output = {name: value for name, value in features.items() if "cu_seq_lens" not in name}
        states = features["token_embeddings"][0]
        sample_count = count_feature_samples(features)
        is_pooled = output.pop(POOLED_MASK_KEY, None)
        vectors = [
            pool_segments(states, features["cu_seq_lens_q"], sample_count, mode, is_pooled)
            for mode in modes
        ]
        output["sentence_embedding"] = torch.cat(vectors, 1)
        return output


def count_feature_samples(features: dict[str, Any]) -> int:
    """Return the number of rows of `sentence_embedding`."""
    if "sample_mask" not in features:
        raise OptionError("Add the batch's sample_mask to the features of each text.")
    return len(features["sample_mask"])
