"""Giving a tokenizer the chat template that a dataset was written with."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, get_args
from weakref import WeakKeyDictionary

from jinja2 import TemplateError

from shardstream.errors import OptionError, format_option
from shardstream.integrations.model.description import DataDescription
from shardstream.text.chat import (
    SPLIT_STOP_TOKEN,
    Learn,
    describe_split_stop,
    get_template_sources,
    hash_chat_settings,
)

# The Jinja sources for conversations without tools and with tools.
type Sources = tuple[str, ...]

_ANSWER = "shardstream"
# Datasets of version 0.1 store only a hash of their settings. These options are tried against it.
_COMMON_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"enable_thinking": False},
    {"enable_thinking": True},
)
# By tokenizer: the dataset whose template it was given.
_applied: WeakKeyDictionary[Any, tuple[str, Sources]] = WeakKeyDictionary()


def apply_chat_template(model: Any, tokenizer: Any, data: DataDescription, is_saved: bool) -> None:
    """Set `tokenizer.chat_template` to the data's, and raise if the data has several.

    `is_saved` is false if the caller does not hold `tokenizer`, so that a change would be lost.
    """
    if not data.chat_writes:
        return
    _check_can_stop(model, data)
    # By template: a dataset that was written with it, for error messages.
    dataset_names: dict[Sources, str] = {}
    current_sources: Sources = ()
    if tokenizer is not None:
        text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if text_tokenizer.chat_template:
            current_sources = tuple(get_template_sources(text_tokenizer))
        if tokenizer in _applied:
            name, sources = _applied[tokenizer]
            dataset_names[sources] = name
    stored_templates = [write.get("chat_template") for _, write in data.chat_writes]
    candidates = [
        current_sources,
        *dataset_names,
        *(tuple(entry["sources"]) for entry in stored_templates if entry),
    ]
    all_options = []
    for (name, write), entry in zip(data.chat_writes, stored_templates, strict=True):
        if not entry and tokenizer is None:
            continue
        entry = entry or _identify_template(name, write["chat"], candidates)
        dataset_names.setdefault(tuple(entry["sources"]), name)
        all_options.append(entry["options"])
    if len(dataset_names) > 1:
        first_name, second_name, *_ = dataset_names.values()
        raise OptionError(
            f"{first_name} and {second_name} were written with different chat templates, and a "
            "model is saved with one. Write both with the same tokenizer and "
            f"{format_option('Chat(template=...)', flag='--chat-template')}."
        )
    if tokenizer is None:
        return
    [(sources, name)] = dataset_names.items()
    if is_saved and tokenizer not in _applied:
        template = _build_template(sources, all_options)
        tokenizer.chat_template = template
        text_tokenizer.chat_template = template
        _applied[tokenizer] = name, sources
    elif not is_saved and sources != current_sources:
        raise OptionError(
            f"{name} was written with a chat template that the model's tokenizer does not have. "
            "Pass the tokenizer to prepare_model, or to a trainer as processing_class, so that it "
            "gets the template and is saved with it."
        )
    _add_stop_token(model, text_tokenizer)


def _check_can_stop(model: Any, data: DataDescription) -> None:
    """Raise if the turns end in a token of several ids, which is no stop string of `model`."""
    config = getattr(model, "generation_config", None)
    if config is None:  # the model does not generate, as a reward model does not
        return
    stop_strings = config.stop_strings or ()
    if isinstance(stop_strings, str):
        stop_strings = [stop_strings]
    for name, write in data.chat_writes:
        token = write.get(SPLIT_STOP_TOKEN)
        if token and token not in stop_strings:
            raise OptionError(describe_split_stop(token), location=name)


def _identify_template(name: str, settings: str, candidates: Sequence[Sources]) -> dict[str, Any]:
    """Return the template among `candidates`, and the options, whose hash is `settings`."""
    choices = product(candidates, _COMMON_OPTIONS, get_args(Learn), (False, True))
    for sources, options, learn, control_tokens in choices:
        if hash_chat_settings(sources, options, learn, control_tokens) == settings:
            return {"sources": sources, "options": options}
    raise OptionError(
        f"{name} does not store its chat template, and was not written with the tokenizer's "
        "template and default options. Set tokenizer.chat_template to the text of the template "
        "that it was written with, or write the dataset again."
    )


def _build_template(sources: Sources, all_options: Sequence[Mapping[str, Any]]) -> Any:
    """Return a `chat_template` whose defaults are the options that all writes have in common."""
    defaults = ""
    for name, value in all_options[0].items():
        if all(name in options and options[name] == value for options in all_options):
            defaults += f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
    default, tool_use = (defaults + source for source in sources)
    if default == tool_use:
        return default
    return {"default": default, "tool_use": tool_use}


def _add_stop_token(model: Any, tokenizer: Any) -> None:
    """Make `generate` stop at the token that ends a turn, which a base model does not know."""
    config = getattr(model, "generation_config", None)
    if config is None:
        return
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError:  # the template requires another form of conversation
        return
    # The first token after the assistant's answer ends its turn.
    ids = tokenizer.encode(text.rpartition(_ANSWER)[2].strip(), add_special_tokens=False)
    if not ids or ids[0] not in tokenizer.added_tokens_decoder:
        return
    stop_ids = config.eos_token_id
    if isinstance(stop_ids, int):
        stop_ids = [stop_ids]
    if ids[0] not in (stop_ids or ()):
        config.eos_token_id = [*(stop_ids or ()), ids[0]]
