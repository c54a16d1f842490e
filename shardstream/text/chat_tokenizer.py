"""Loads common chat tokenizers as `AutoTokenizer` does, without importing transformers.

`AutoTokenizer` selects a class by the model type and the configuration, and most classes replace
parts of `tokenizer.json`: SmolLM2 loses a pre-tokenizer. This module reproduces three classes, to
the byte. For any other class, key or added token it returns None, and transformers loads the files.
"""

import json
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from shardstream.text.byte_level import SPLIT_PATTERNS
from shardstream.text.files import TEMPLATE_FILE, TokenizerFiles
from shardstream.text.json_tokenizer import Engine, JsonTokenizer
from shardstream.text.specs import Spec, list_normalizers, list_pre_tokenizers, parse_spec
from shardstream.text.tokenizer import ROLES

# A class that changes the ids of its tokenizer.json is reproduced only under this release, since
# a later one may correct that. tests/write/test_chat_tokenizer.py compares with the installed one.
VERIFIED_RELEASE = "5.27."
_TOKEN_KEYS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")
_KNOWN_KEYS = {
    *_TOKEN_KEYS,
    *_TOKEN_LIST_KEYS,
    *("added_tokens_decoder", "chat_template", "tokenizer_class"),
    # These do not affect a tokenizer that is loaded from a tokenizer.json.
    *("add_bos_token", "add_eos_token", "backend", "clean_up_tokenization_spaces", "errors"),
    *("is_local", "local_files_only", "model_input_names", "model_max_length", "padding_side"),
    *("truncation_side", "vocab_size"),
}
_KEYS_THAT_MUST_BE_FALSE = ("add_prefix_space", "split_special_tokens")
_END_OF_TEXT = "<|endoftext|>"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_DECODER = {**_BYTE_LEVEL, "add_prefix_space": True, "use_regex": True}
_QWEN2_SPLIT = {
    "type": "Split",
    "pattern": {"Regex": SPLIT_PATTERNS[1]},
    "behavior": "Isolated",
    "invert": False,
}


class TemplateConfig(NamedTuple):
    """What a tokenizer's configuration provides for chats.

    Attributes:
        sources: The templates for conversations without and with tools, or [] if there are none.
        special_tokens: The template's variables, such as `eos_token`.
    """

    sources: list[str]
    special_tokens: dict[str, str]


class _TokenizerClass(NamedTuple):
    """A class of transformers.

    Attributes:
        model_types: Those for which `AutoTokenizer` selects the class that the configuration names.
        default_token_keys: The special tokens that default to `<|endoftext|>`.
        components: What replaces the file's components. With None, the file is loaded as it is.
    """

    model_types: tuple[str, ...]
    default_token_keys: tuple[str, ...] = ()
    components: Spec | None = None


_GENERIC_CLASS = _TokenizerClass(("llama", "gpt_oss", "smollm3"))
CLASSES = {
    "PreTrainedTokenizerFast": _GENERIC_CLASS,
    "TokenizersBackend": _GENERIC_CLASS,
    "GPT2Tokenizer": _TokenizerClass(
        ("llama", "gpt2"),
        ("bos_token", "eos_token", "unk_token"),
        {"normalizer": None, "pre_tokenizer": {**_BYTE_LEVEL, "use_regex": True}},
    ),
    "Qwen2Tokenizer": _TokenizerClass(
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        ("eos_token", "unk_token", "pad_token"),
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [_QWEN2_SPLIT, {**_BYTE_LEVEL, "use_regex": False}],
            },
        },
    ),
}


def load_chat_tokenizer(files: TokenizerFiles) -> tuple[JsonTokenizer, TemplateConfig] | None:
    """Return what `AutoTokenizer` would load from `files`, or None if that is not certain."""
    release = _get_transformers_release()
    # Under tokenizers 1.x transformers does not import, and reports that.
    if not release or hasattr(tokenizers.Tokenizer, "compile"):
        return None
    config = _read_json(files, "tokenizer_config.json")
    tokenizer_class = CLASSES.get(str(config.get("tokenizer_class")))
    if not tokenizer_class or not _is_plain_config(config, files):
        return None
    model_config = _read_json(files, "config.json")
    has_known_model = model_config.get("model_type") in tokenizer_class.model_types
    if (model_config and not has_known_model) or "model_name" in model_config:
        return None
    path = files.find("tokenizer.json")
    if not path:
        return None
    file_spec = parse_spec(path.read_bytes(), files.name)
    defaults = dict.fromkeys(tokenizer_class.default_token_keys, _END_OF_TEXT)
    config = defaults | config
    if not _is_plain_spec(file_spec) or not _has_all_tokens(file_spec, config):
        return None
    spec = _replace_components(file_spec, tokenizer_class)
    changes_ids = _get_encoding_rules(spec) != _get_encoding_rules(file_spec)
    if changes_ids and not (has_known_model and release.startswith(VERIFIED_RELEASE)):
        return None

    engine = Engine(json.dumps(spec), files.name)
    if engine.backend.post_processor is None:
        processor = tokenizers.processors.TemplateProcessing(single="$A:0", pair="$A:0 $B:1")
        engine.backend.post_processor = processor
    special_tokens = {key: config[key] for key in _TOKEN_KEYS if config.get(key)}
    roles = {role: config[f"{role}_token"] for role in ROLES if config.get(f"{role}_token")}
    tokenizer = JsonTokenizer(engine.backend.to_str().encode(), Path(files.name).name, roles)
    tokenizer.engine = engine
    template = config.get("chat_template")
    template_path = files.find(TEMPLATE_FILE)
    if template_path:
        template = template_path.read_text("utf-8")
    sources = [template, template] if template else []
    return tokenizer, TemplateConfig(sources, special_tokens)


def _get_transformers_release() -> str | None:
    try:
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None


def _read_json(files: TokenizerFiles, name: str) -> dict[str, Any]:
    """Return a file's object, or {} if there is no such file."""
    path = files.find(name)
    if not path:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except TypeError, ValueError:
        # No check accepts this, so transformers reports the error.
        return {"is_invalid": True}


def _is_plain_config(config: dict[str, Any], files: TokenizerFiles) -> bool:
    """Return whether `config` has only known settings, and no other file overrides them."""
    other_files = [f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")]
    if "added_tokens_decoder" not in config:
        other_files += ["special_tokens_map.json", "added_tokens.json"]
    return (
        config.keys() <= {*_KNOWN_KEYS, *_KEYS_THAT_MUST_BE_FALSE}
        and not any(map(config.get, _KEYS_THAT_MUST_BE_FALSE))
        and all(isinstance(config.get(key), str | None) for key in (*_TOKEN_KEYS, "chat_template"))
        and all(isinstance(config.get(key) or [], list) for key in _TOKEN_LIST_KEYS)
        and not any(map(files.find, other_files))
    )


def _is_plain_spec(spec: Spec) -> bool:
    model = spec["model"]
    has_saved_state = spec.get("padding") or spec.get("truncation") or model.get("dropout")
    return model.get("type") == "BPE" and not has_saved_state


def _has_all_tokens(spec: Spec, config: dict[str, Any]) -> bool:
    """Return whether transformers would neither add a token to `spec` nor change one."""
    token_by_id = {}
    for token in spec["added_tokens"]:
        token_by_id[str(token["id"])] = {key: token[key] for key in token if key != "id"}
    ids = [token["id"] for token in spec["added_tokens"]]
    if config.get("added_tokens_decoder", token_by_id) != token_by_id or ids != sorted(ids):
        return False
    plain_special_tokens = [
        token["content"]
        for token in spec["added_tokens"]
        if token.get("special")
        and not any(map(token.get, ("lstrip", "rstrip", "single_word", "normalized")))
    ]
    named_tokens = [config[key] for key in _TOKEN_KEYS if config.get(key) is not None]
    for key in _TOKEN_LIST_KEYS:
        named_tokens += config.get(key) or []
    return all(token in plain_special_tokens for token in named_tokens)


def _replace_components(spec: Spec, tokenizer_class: _TokenizerClass) -> Spec:
    if not tokenizer_class.components:
        return spec
    model = {
        "type": "BPE",
        "continuing_subword_prefix": "",
        "end_of_word_suffix": "",
        "vocab": spec["model"]["vocab"],
        "merges": spec["model"]["merges"],
    }
    return {**spec, **tokenizer_class.components, "decoder": _DECODER, "model": model}


def _get_encoding_rules(spec: Spec) -> list[Any]:
    """Return what determines the ids, besides the vocabulary and the merges."""
    steps = [{**step, "trim_offsets": None} for step in list_pre_tokenizers(spec)]
    model_options = {
        key: value
        for key, value in spec["model"].items()
        if value and key not in ("vocab", "merges")
    }
    return [list_normalizers(spec), steps, model_options]
