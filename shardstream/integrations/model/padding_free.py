"""Adapting a model to packed and padding-free batches, if it then passes a probe."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from shardstream.errors import OptionError
from shardstream.integrations.model.adapters import (
    ClassifierAdapter,
    PoolingAdapter,
    PositionAdapter,
    RouterAdapter,
    Seq2SeqAdapter,
    StackAdapter,
    install_adapter,
    set_attribute,
)
from shardstream.integrations.model.attention import add_relative_bias, list_attention_layers
from shardstream.integrations.model.description import DataDescription
from shardstream.integrations.model.probe import Probe, Task
from shardstream.integrations.packing import (
    PREPARED_ATTRIBUTE,
    check_packing,
    enter_probe_mode,
    get_attention_name,
    probe_packing,
)
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.layouts.causal import Causal
from shardstream.layouts.preference import Preference

# What model code raises for inputs that it was not written for. OptionError is a ValueError.
_MODEL_ERRORS = (TypeError, ValueError, RuntimeError, LookupError, AttributeError)


def adapt_to_segments(model: Any, data: DataDescription) -> None:
    """Make `model` take batches with several samples in a row, or raise and leave it unchanged."""
    shape = data.batch_shape
    if shape is None or shape.has_row_per_sample:
        return
    pretrained_models = _list_pretrained_models(model)
    if not isinstance(data.layout, BiEncoder):  # which may have an encoder for each text
        pretrained_models = pretrained_models[:1]
    callers = [_find_caller(model, pretrained) for pretrained in pretrained_models]

    if isinstance(data.layout, Causal):
        # Many decoders separate samples by `position_ids` without an adapter, only more slowly.
        if callers and "flash" not in get_attention_name(callers[0]):
            _try_packing(callers[0], pretrained_models[0], data, not shape.has_single_row)
        check_packing(callers[0] if callers else model, shape)
        return
    with ExitStack() as undo:
        # All come first, because one caller may run several.
        for pretrained in pretrained_models:
            _raise_problem(pretrained, _find_static_problem(pretrained, data))
            _install_adapters(pretrained, undo)
        for caller, pretrained in zip(callers, pretrained_models, strict=True):
            task = _choose_task(caller, pretrained, data)
            if task not in _get_prepared_tasks(pretrained):
                if task == "embeddings" and len(pretrained_models) > 1:
                    # A Router runs only the encoder of its default route.
                    _raise_problem(pretrained, _run_probe(pretrained, pretrained, "tokens", undo))
                _raise_problem(pretrained, _run_probe(caller, pretrained, task, undo))
                _mark_prepared(pretrained, task, undo)
        undo.pop_all()


def _try_packing(
    caller: Any, pretrained: Any, data: DataDescription, has_several_rows: bool
) -> None:
    if "packed" in _get_prepared_tasks(pretrained) or _find_static_problem(pretrained, data):
        return
    with ExitStack() as undo:
        _install_adapters(pretrained, undo)
        try:
            problem = probe_packing(caller, has_several_rows, next(caller.parameters()).device)
        except _MODEL_ERRORS:
            return
        if not problem:
            _mark_prepared(pretrained, "packed", undo)
            undo.pop_all()


def _raise_problem(pretrained: Any, problem: str) -> None:
    if problem:
        raise OptionError(
            f"{type(pretrained).__name__} cannot take padding-free batches: it {problem}. Train "
            "it with padding_free=False."
        )


def _list_pretrained_models(module: Any) -> list[Any]:
    """Return the outermost transformers models in `module`."""
    if isinstance(module, PreTrainedModel):
        return [module]
    models = (model for child in module.children() for model in _list_pretrained_models(child))
    return list(dict.fromkeys(models))


def _list_stacks(pretrained: Any) -> list[Any]:
    """Return the text encoders and decoders: the innermost models that have attention layers."""
    models = [
        module
        for module in pretrained.modules()
        if isinstance(module, PreTrainedModel) and list_attention_layers(module)
    ]
    return [
        model
        for model in models
        if model.main_input_name == "input_ids"
        and not any(module in models for module in model.modules() if module is not model)
    ]


def _find_caller(model: Any, pretrained: Any) -> Any:
    """Return the module to probe, which includes the wrappers that take part in a forward pass."""
    for module in model.modules():
        if _is_sentence_transformer(module) and pretrained in module.modules():
            return module
    if hasattr(type(model), "preprocess"):  # a CrossEncoder passes its features on as keywords
        return pretrained
    if getattr(model, "config", None) is pretrained.config:  # such as PEFT's or FSDP's
        return model
    return pretrained


def _is_sentence_transformer(module: Any) -> bool:
    return hasattr(type(module), "encode") and hasattr(type(module), "preprocess")


def _is_classifier(pretrained: Any) -> bool:
    return any("SequenceClassification" in base.__name__ for base in type(pretrained).__mro__)


def _choose_task(caller: Any, pretrained: Any, data: DataDescription) -> Task:
    if _is_sentence_transformer(caller):
        return "embeddings"
    if isinstance(data.layout, Preference):
        return "preference"
    if _is_classifier(pretrained):
        return "classes"
    if pretrained.config.is_encoder_decoder:
        return "seq2seq"
    return "tokens"


def _find_static_problem(pretrained: Any, data: DataDescription) -> str:
    """Return a problem that a probe with short samples cannot find, or ""."""
    if next(pretrained.parameters()).is_meta:
        return "is on the meta device, so call prepare_model after its weights are loaded"
    stacks = _list_stacks(pretrained)
    if not stacks:
        return "does not use the attention interface of transformers"
    if isinstance(data.layout, Preference) and _is_classifier(pretrained):
        return "returns one score for a segment, which holds both responses"
    for stack in stacks:
        config = stack.config
        layer_types = getattr(config, "layer_types", None)
        if getattr(config, "attention_chunk_size", None):
            return "has chunked attention"
        has_window = layer_types is None or "sliding_attention" in layer_types
        if has_window and getattr(config, "sliding_window", None):
            # Some models apply their window only through the mask, which an adapter replaces.
            layer_classes = {type(layer) for layer in list_attention_layers(stack)}
            sources = [inspect.getsource(layer_class.forward) for layer_class in layer_classes]
            if not any("sliding_window=" in source for source in sources):
                return "does not pass its sliding_window to the attention function"
    return ""


def _install_adapters(pretrained: Any, undo: ExitStack) -> None:
    if _get_prepared_tasks(pretrained):
        return
    for stack in _list_stacks(pretrained):
        positions = None
        takes_position_ids = "position_ids" in inspect.signature(type(stack).forward).parameters
        if hasattr(stack, "embed_positions") and not takes_position_ids:
            positions = install_adapter(stack.embed_positions, PositionAdapter, undo)
        install_adapter(stack, partial(StackAdapter, positions=positions), undo)
        for layer in list_attention_layers(stack):
            if hasattr(layer, "has_relative_attention_bias"):
                undo.enter_context(
                    layer.register_forward_pre_hook(add_relative_bias, with_kwargs=True)
                )
    if _is_classifier(pretrained):
        install_adapter(pretrained, ClassifierAdapter, undo)
    elif pretrained.config.is_encoder_decoder:
        install_adapter(pretrained, Seq2SeqAdapter, undo)
    elif pretrained.base_model is not pretrained and _has_router_loss(pretrained):
        install_adapter(pretrained, RouterAdapter, undo)


def _has_router_loss(pretrained: Any) -> bool:
    return hasattr(pretrained.config.get_text_config(), "router_aux_loss_coef")


def _run_probe(caller: Any, pretrained: Any, task: Task, undo: ExitStack) -> str:
    if task == "embeddings":
        for module in caller.modules():
            if hasattr(module, "pooling_mode"):
                install_adapter(module, PoolingAdapter, undo)
    device = next(pretrained.parameters()).device
    config = pretrained.config
    with ExitStack() as restore:
        restore.enter_context(enter_probe_mode(caller))
        if task == "classes":  # a classifier sets this from the first labels that it gets
            restore.callback(setattr, config, "problem_type", config.problem_type)
        if device.type == "cpu" and "flash" in get_attention_name(pretrained):
            # The padded batch cannot run with FlashAttention until the model is on a GPU.
            for stack in _list_stacks(pretrained):
                name = stack.config._attn_implementation
                restore.callback(setattr, stack.config, "_attn_implementation", name)
                stack.config._attn_implementation = "eager"
        try:
            return Probe(caller, task, device).find_problem()
        except _MODEL_ERRORS as error:
            return f"fails on a test batch ({type(error).__name__}: {error})"


def _get_prepared_tasks(pretrained: Any) -> tuple[str, ...]:
    stacks = _list_stacks(pretrained)
    if not stacks:
        return ()
    return tuple(getattr(stacks[0], PREPARED_ATTRIBUTE, ()))


def _mark_prepared(pretrained: Any, task: str, undo: ExitStack) -> None:
    tasks = (*_get_prepared_tasks(pretrained), task)
    for stack in _list_stacks(pretrained):
        set_attribute(stack, PREPARED_ATTRIBUTE, tasks, undo)
