"""Checks of the models that get packed or padding-free batches, with or without `prepare_model`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardstream.errors import OptionError
from shardstream.integrations.private_names import check_private_names
from shardstream.layouts.causal import build_packing_inputs
from shardstream.plan.shape import BatchShape

check_private_names("torch", torch.nn.Module, "_call_impl")

PACKED_KEY = "seq_idx"  # only the batches of a decoder have it
# On an encoder or decoder that `prepare_model` has adapted: the tasks whose probes it passed.
PREPARED_ATTRIBUTE = "_shardstream_tasks"
# The last two call the `forward` of their model directly, which bypasses that model's guard.
_GUARDED_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "peft": "PeftModel",
    "sentence_transformers.base.modules.transformer": "Transformer",
}
_SAMPLE_LENGTHS = (7, 9, 8)  # of each packed row
# A difference counts only if it exceeds the measured numerical noise by this factor.
NOISE_FACTOR = 4
# Relative errors of the logits that different kernels cause. The first allows for TF32.
_FLOAT32_TOLERANCE = 0.003
_HALF_TOLERANCE = 0.03

_is_probing = ContextVar("is_probing", default=False)
# By module: the attention implementations that passed, and whether the batch had several rows.
_passed_setups: WeakKeyDictionary[Any, set[tuple[str, bool]]] = WeakKeyDictionary()


def check_packing(model: Any, batch_shape: BatchShape) -> None:
    """Raise `OptionError` unless `model` gives packed samples the logits of a padded batch.

    If the model cannot run on its current device, the guard checks its first packed batch.
    """
    install_packing_guard()
    device = next(model.parameters()).device
    needs_gpu = "flash" in get_attention_name(model) and device.type == "cpu"
    if device.type == "meta" or needs_gpu:
        return
    message = _find_packing_error(model, not batch_shape.has_single_row, device)
    if message:
        raise OptionError(message)


def has_segments(batch: Mapping[str, Any]) -> bool:
    """Return whether `batch` is packed or padding-free."""
    return "cu_seq_lens_q" in batch or "sample_mask" in batch


def install_packing_guard() -> None:
    """Make each Hugging Face model check that it can take a packed or padding-free batch.

    The first packed batch runs `check_packing`. Other batches raise unless the model is prepared.
    A batch cannot see which model it is passed to, and torch's global hooks get no keyword
    arguments. So this wraps the call of the base classes, if the program has imported them.
    """
    for module_name, class_name in _GUARDED_CLASSES.items():
        model_class = getattr(sys.modules.get(module_name), class_name, None)
        if model_class:
            _patch_model_class(model_class)


@cache
def _patch_model_class(model_class: Any) -> None:
    # An earlier `torch.compile(model)` has bound `__call__`, and `model.compile()` `_call_impl`.
    model_class.__call__ = _add_guard(model_class.__call__)
    model_class._call_impl = _add_guard(model_class._call_impl)


def _add_guard(call: Callable[..., Any]) -> Callable[..., Any]:
    # These decorators import Dynamo, which takes seconds, so they are not applied at import.
    # Dynamo runs the first once while it traces, on the real model, with no graph break.
    find_while_tracing = torch.compiler.assume_constant_result(_find_batch_error)  # type: ignore[no-untyped-call]
    find_without_tracing: Any = torch.compiler.disable(lambda *args: _find_batch_error(*args))  # type: ignore[no-untyped-call]

    def call_with_guard(self: Any, *arguments: Any, **keywords: Any) -> Any:
        batch = keywords
        # sentence-transformers passes a dict, which has a modality if the library made it.
        if arguments and isinstance(arguments[0], dict) and "modality" not in arguments[0]:
            batch = arguments[0]
        bounds = batch.get("cu_seq_lens_q")
        if bounds is not None:
            kind = _get_batch_kind(batch)
            seq_idx = batch.get(PACKED_KEY)
            find_error = find_without_tracing
            if torch.compiler.is_dynamo_compiling():
                find_error = find_while_tracing
            # The branch turns a symbolic batch size into a constant for Dynamo.
            if seq_idx is not None and seq_idx.shape[0] > 1:
                message = find_error(self, kind, True, bounds.device)
            else:
                message = find_error(self, kind, False, bounds.device)
            if message:
                raise OptionError(message)
        return call(self, *arguments, **keywords)

    return call_with_guard


def _get_batch_kind(batch: Mapping[str, Any]) -> str:
    if "prompt_ends" in batch:
        return "preference"
    if "sample_mask" in batch or "decoder_cu_seq_lens_q" in batch:
        return "padding_free"
    if batch.get(PACKED_KEY) is not None:
        return "packed"
    return "text"  # one text of `BiEncoder`, or a batch from a collator of transformers


def _find_batch_error(model: Any, kind: str, has_several_rows: bool, device: torch.device) -> str:
    """Return an error message, or "" if `model` can take a batch of that kind."""
    if _is_probing.get():
        return ""
    if kind == "packed":
        return _find_packing_error(model, has_several_rows, device)
    for module in model.modules():
        for task in vars(module).get(PREPARED_ATTRIBUTE, ()):
            if task == "preference" or (kind != "preference" and task != "packed"):
                return ""
    is_decoder = any(getattr(module, "is_causal", False) for module in model.modules())
    if kind == "text" and is_decoder and hasattr(model, "config"):
        return _find_packing_error(model, has_several_rows, device)
    return (
        f"{type(model).__name__} got a padding-free batch, which it would compute wrongly. Call "
        "prepare_model(model, dataset) from shardstream.integrations.transformers first."
    )


def _find_packing_error(model: Any, has_several_rows: bool, device: torch.device) -> str:
    """Return an error message, or "" if the model passes. A model that passed is not run again."""
    setup = (get_attention_name(model), has_several_rows)
    # The probe calls the model with packed batches, which must not start another probe.
    if _is_probing.get() or setup in _passed_setups.get(model, ()):
        return ""
    try:
        problem = probe_packing(model, has_several_rows, device)
    except (TypeError, ValueError) as error:
        problem = f"rejects a packed batch, whose samples must not see each other ({error})"
    if not problem:
        # Nested models have the guard too, and have just been tested as a part of this one.
        for module in model.modules():
            if module is model or hasattr(module, "config"):
                module_setup = (get_attention_name(module), has_several_rows)
                _passed_setups.setdefault(module, set()).add(module_setup)
        return ""
    message = (
        f'As it runs here, {type(model).__name__} {problem}. Train it with layout="causal", '
        "which pads very little under max_tokens."
    )
    if has_several_rows:
        message += " Its kernels may support a single packed row, with batch_size=1."
    return message


def get_attention_name(model: Any) -> str:
    return str(getattr(getattr(model, "config", None), "_attn_implementation", None))


@contextmanager
def enter_probe_mode(model: Any) -> Iterator[None]:
    """Turn off dropout, gradients and the guard, and then restore the mode of each module."""
    training_flags = {module: module.training for module in model.modules()}
    token = _is_probing.set(True)
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        _is_probing.reset(token)
        for module, is_training in training_flags.items():
            module.training = is_training


def probe_packing(model: Any, has_several_rows: bool, device: torch.device) -> str:
    """Return what the model does wrong with a packed batch of random ids, or ""."""
    row_count = 2 if has_several_rows else 1
    ids, other_ids = draw_ids(model, (2, row_count, sum(_SAMPLE_LENGTHS))).to(device)
    with enter_probe_mode(model):
        packed = _run_packed(model, ids, _SAMPLE_LENGTHS)
        if _has_leak(model, ids, other_ids, packed):
            return "lets the samples of a packed row see each other"
        if not _matches_padded(model, ids, packed):
            return "gives a packed batch other logits than the same samples in a padded batch"
    return ""


def draw_ids(model: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the same random ids at every call, without using torch's generator."""
    if hasattr(model, "get_input_embeddings"):
        model = model.get_input_embeddings()
    sizes = (getattr(module, "num_embeddings", 0) for module in model.modules())
    # Special tokens, which a model may treat differently, have the lowest or the highest ids.
    stop = min(next(filter(None, sizes), 16), 2000)
    return torch.from_numpy(np.random.default_rng(0).integers(stop // 2, stop, shape))


def _has_leak(model: Any, ids: torch.Tensor, other_ids: torch.Tensor, packed: torch.Tensor) -> bool:
    """Return whether the second sample of a row depends on the first.

    All runs have one shape, so this finds a leak that is far below the tolerance of
    `_matches_padded`. A causal model cannot see the third sample: changing it measures the noise.
    """
    first, second, third = _get_sample_slices()

    def measure_change(columns: slice) -> torch.Tensor:
        changed_ids = ids.clone()
        changed_ids[:, columns] = other_ids[:, columns]
        logits = _run_packed(model, changed_ids, _SAMPLE_LENGTHS)
        return (logits - packed)[:, second].abs().max()

    noise = NOISE_FACTOR * measure_change(third) + 1e-6 * packed.abs().max()
    return bool(measure_change(first) > noise)


def _matches_padded(model: Any, ids: torch.Tensor, packed: torch.Tensor) -> bool:
    samples = [row[columns] for row in ids for columns in _get_sample_slices()]
    if hasattr(model, "config"):
        mask = pad_sequence([torch.ones_like(sample) for sample in samples], batch_first=True)
        padded_ids = pad_sequence(samples, batch_first=True)
        padded = _run_model(model, input_ids=padded_ids, attention_mask=mask)
        expected = padded[mask.bool().to(padded.device)]
        # One sample with and without padding shows the noise of different kernels.
        unbatched = _run_model(model, input_ids=samples[0][None])[0]
        noise = _measure_error(unbatched, expected[: len(unbatched)])
    else:  # a custom model may accept only packed batches
        rows = [_run_packed(model, sample[None], (len(sample),))[0] for sample in samples]
        expected = torch.cat(rows)
        noise = 0.0
    tolerance = get_tolerance(model, expected)
    return _measure_error(packed.flatten(0, 1), expected) <= tolerance + NOISE_FACTOR * noise


def _get_sample_slices() -> list[slice]:
    stops = np.cumsum(_SAMPLE_LENGTHS).tolist()
    return [slice(stop - length, stop) for stop, length in zip(stops, _SAMPLE_LENGTHS, strict=True)]


def get_tolerance(model: Any, logits: torch.Tensor) -> float:
    """Return the relative error that different kernels may cause in `logits`, a model's output."""
    if _is_half_precision(model, logits):
        return _HALF_TOLERANCE
    return _FLOAT32_TOLERANCE


def _is_half_precision(model: Any, logits: torch.Tensor) -> bool:
    # Accelerate applies autocast inside `forward`, where a final norm returns float32.
    is_wrapped = any("_original_forward" in vars(module) for module in model.modules())
    if is_wrapped or torch.is_autocast_enabled(logits.device.type):
        return True
    # Under autocast the parameters are float32, but the logits have only 16 significant bits.
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(logits, logits.to(dtype).float()):
            return True
    return any(parameter.element_size() < 4 for parameter in model.parameters())


def _measure_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the median relative error of a token. Rounding can reroute single tokens in a MoE."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return float(errors.median())


def _run_packed(model: Any, ids: torch.Tensor, lengths: tuple[int, ...]) -> torch.Tensor:
    inputs = build_packing_inputs(np.tile(lengths, len(ids)), tuple(ids.shape))
    row_positions = np.concatenate([np.arange(length) for length in lengths])
    inputs["position_ids"] = np.tile(row_positions, (len(ids), 1))
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            inputs[name] = torch.from_numpy(value).to(ids.device)
    return _run_model(model, input_ids=ids, **inputs)


def _run_model(model: Any, **inputs: Any) -> torch.Tensor:
    """Return the logits or, from a model with no head, the last hidden state."""
    output = model(use_cache=False, **inputs)
    if isinstance(output, dict):
        output = output.get("logits", output.get("last_hidden_state"))
    elif isinstance(output, tuple):
        output = output[0]
    if not isinstance(output, torch.Tensor) or output.ndim != 3:
        raise TypeError("it returns no logits for each token")
    return output.float()
