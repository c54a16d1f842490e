"""Converts transformers tokenizers. NLLB, mBART, M2M100 and Marian can be loaded no other way."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
lazy from transformers import AutoTokenizer

from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.schema import TARGET
from shardstream.storage.hub_client import clamp_hub_timeouts
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.lookup import LookupTokenizer
from shardstream.text.tokenization import FieldTokenizer, Tokenization
from shardstream.text.tokenizer import ROLES, Tokenizer
from shardstream.text.vocabulary import Namespace

# Lowercase prefixes of the tokenizer classes whose special tokens depend on a language or a side.
FAMILIES = ("nllb", "mbart", "m2m100", "marian", "seamlessm4t")
_PROBE_TEXT = "a a a"


def load_pretrained(name: str, feature: str = "") -> Any:
    """Load the tokenizer `name`. `feature` says what needs transformers, if it is not installed."""
    try:
        # The first use of the name runs the lazy import.
        load = AutoTokenizer.from_pretrained
    except ImportError:
        raise InputError(
            f"{feature or name} needs transformers. Install it with: pip install transformers"
        ) from None
    clamp_hub_timeouts()
    try:
        return load(name)
    except Exception as error:  # transformers raises many exception types
        raise InputError(f"transformers cannot load the tokenizer {name}: {error}") from error


def has_dropout(pretrained: Any) -> bool:
    """Return whether a transformers tokenizer applies BPE dropout."""
    if not pretrained.is_fast:
        return False
    return bool(getattr(pretrained.backend_tokenizer.model, "dropout", None))


def convert_pretrained(
    original: Any, name: str, field: str, options: Tokenization
) -> FieldTokenizer:
    """Return the tokenizer and the template of `field`.

    Args:
        original: A transformers tokenizer. It is not modified.
        name: The tokenizer's name, for messages.
        field: The field's name. `tgt` is encoded as a target, and any other as a source.
        options: The added tokens and the languages.
    """
    pretrained = original
    has_added_tokens = options.added_tokens or options.added_special_tokens
    if has_added_tokens or options.src_lang or options.tgt_lang or not original.is_fast:
        # Adding tokens and setting a language modify the object. A slow one is also kept
        # for splitting, so each field needs a separate copy.
        pretrained = copy.deepcopy(original)
        pretrained.add_tokens(list(options.added_tokens))
        pretrained.add_tokens(list(options.added_special_tokens), special_tokens=True)
    # Serialized before the language is set, so that both sides store the same file.
    data = None
    if pretrained.is_fast:
        data = pretrained.backend_tokenizer.to_str().encode()
    if has_dropout(pretrained):
        # Inferring the affixes needs the same ids from two calls.
        pretrained = copy.deepcopy(pretrained)
        pretrained.backend_tokenizer.model.dropout = None
    tag_ids = _set_language(pretrained, name, field, options)
    prefix, suffix = _infer_affixes(pretrained, field)
    roles = {}
    for role in ROLES:
        token = getattr(pretrained, f"{role}_token", None)
        if token:
            roles[role] = str(token)
    tokenizer: Tokenizer
    if data:
        tokenizer = JsonTokenizer(data, name, roles)
    else:
        tokenizer = _convert_slow_tokenizer(pretrained, name, field, roles)
    return FieldTokenizer(tokenizer, (*prefix, *tag_ids), tuple(suffix))


def _infer_affixes(pretrained: Any, field: str) -> tuple[list[int], list[int]]:
    """Return the ids before and after a text, by encoding one with and without special tokens."""
    keyword = "text_target" if field == TARGET else "text"
    text_ids = pretrained(**{keyword: _PROBE_TEXT}, add_special_tokens=False)["input_ids"]
    ids = pretrained(**{keyword: _PROBE_TEXT})["input_ids"]
    length = len(text_ids)
    start = next(index for index in range(len(ids)) if ids[index : index + length] == text_ids)
    return ids[:start], ids[start + length :]


def _set_language(pretrained: Any, name: str, field: str, options: Tokenization) -> Sequence[int]:
    """Set the language of `field`. Return the ids that must follow the template's prefix."""
    is_marian = hasattr(pretrained, "spm_source")
    if is_marian:
        if field == TARGET:
            return ()
        return _get_marian_tag_ids(pretrained, name, options)
    language = options.src_lang
    option = format_option("src_lang")
    if field == TARGET:
        language = options.tgt_lang
        option = format_option("tgt_lang")
    if not hasattr(type(pretrained), "src_lang"):
        if options.src_lang or options.tgt_lang:
            raise OptionError(
                f"{name} has no language tokens.",
                remedy=f"Omit {format_option('src_lang')} and {format_option('tgt_lang')}.",
            )
        return ()
    tokens = getattr(pretrained, "lang_code_to_id", None) or pretrained.get_added_vocab()
    # Added tokens such as <mask> or [PAD] are not languages. M2M100 writes "de" as "__de__".
    codes = {token.strip("_") for token in tokens if token[0] not in "<["}
    if language not in codes:
        raise OptionError(
            f"{name} marks each side with its language, so it needs {option}, not {language!r}. "
            f"Its codes are: {', '.join(sorted(codes))}."
        )
    pretrained.tgt_lang = language
    pretrained.src_lang = language
    return ()


def _get_marian_tag_ids(pretrained: Any, name: str, options: Tokenization) -> Sequence[int]:
    """Return the id of the `>>code<<` tag that a multilingual model expects in its source."""
    codes = [tag[2:-2] for tag in pretrained.supported_language_codes]
    if codes and options.tgt_lang not in codes:
        raise OptionError(
            f"{name} translates into several languages, so it needs {format_option('tgt_lang')}, "
            f"not {options.tgt_lang!r}. Its codes are: {', '.join(sorted(codes))}."
        )
    if options.src_lang and options.src_lang == pretrained.target_lang != pretrained.source_lang:
        raise OptionError(
            f"{name} translates from {pretrained.source_lang} to {pretrained.target_lang}, "
            f"not from {options.src_lang}. Use the model for the other direction."
        )
    if not codes:
        return []
    return [pretrained.convert_tokens_to_ids(f">>{options.tgt_lang}<<")]


def _convert_slow_tokenizer(
    pretrained: Any, name: str, field: str, roles: dict[str, str]
) -> Tokenizer:
    """Wrap a tokenizer that has no `tokenizer.json`. Only its vocabulary is stored."""
    ids = pretrained.get_vocab()
    if field == TARGET and getattr(pretrained, "separate_vocabs", False):
        ids = pretrained.get_tgt_vocab()
    ids = {**ids, **getattr(pretrained, "lang_token_to_id", {})}
    # A namespace has consecutive ids, so gaps get placeholder tokens.
    tokens = [f"<unused-{token_id}>" for token_id in range(max(ids.values()) + 1)]
    for token, token_id in ids.items():
        tokens[token_id] = token
    all_special_tokens = pretrained.all_special_tokens
    special_tokens = [token for token in all_special_tokens if token not in roles.values()]
    added_tokens = [
        token for token in pretrained.get_added_vocab() if token not in all_special_tokens
    ]
    splitter = partial(_split_sources, pretrained)
    if field == TARGET:
        splitter = partial(_split_targets, pretrained, tokens)
    namespace = Namespace(name, tokens, roles)
    method = type(pretrained).__name__
    return LookupTokenizer(namespace, splitter, method, name, added_tokens, special_tokens)


def _split_sources(pretrained: Any, texts: pa.Array) -> pa.Array:
    pieces = [pretrained.tokenize(text, split_special_tokens=True) for text in texts.to_pylist()]
    return pa.array(pieces, pa.large_list(pa.string()))


def _split_targets(pretrained: Any, tokens: Sequence[str], texts: pa.Array) -> pa.Array:
    """`tokenize()` has no target mode, so encode with `text_target` and map ids to `tokens`."""
    pieces = []
    for text in texts.to_pylist():
        encoded = pretrained(
            text_target=text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        pieces.append([tokens[token_id] for token_id in encoded["input_ids"]])
    return pa.array(pieces, pa.large_list(pa.string()))
