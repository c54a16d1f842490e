"""Loads the tokenizer that a user names, and builds an encoder for each field."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.lines import read_all_lines
from shardstream.ingest.sniffing import check_not_lfs_pointer
from shardstream.text.chat import Chat, ChatEncoder, get_template_config
from shardstream.text.chat_tokenizer import TemplateConfig, load_chat_tokenizer
from shardstream.text.files import TEMPLATE_FILE, TokenizerFiles
from shardstream.text.json_tokenizer import Engine, JsonTokenizer
from shardstream.text.lookup import LookupTokenizer
from shardstream.text.sentencepiece import SentencePieceTokenizer
from shardstream.text.specs import add_tokens, make_bert_spec, make_gpt2_spec, parse_spec
from shardstream.text.splitters import BpeCodes, Splitter, is_fastbpe_format, make_word_splitter
from shardstream.text.tokenization import FieldEncoder, FieldTokenizer, Tokenization
from shardstream.text.tokenizer import Tokenizer
from shardstream.text.transformers import FAMILIES, convert_pretrained, has_dropout, load_pretrained
from shardstream.text.vocabulary import Vocabulary, is_token_mapping, is_vocabulary
from shardstream.text.vocabulary_files import is_bare_token_list, is_token_list, read_token_mapping

# A source with this prefix is always loaded by transformers.
_TRANSFORMERS_PREFIX = "transformers:"
_MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_GPT2_FILES = ("encoder.json", "vocab.bpe")
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__")


def load_encoders(options_by_field: Mapping[str, Tokenization]) -> dict[str, FieldEncoder]:
    """Return each field's encoder. Fields with the same tokenizer share it."""
    loader = _TokenizerLoader()
    return {
        field: FieldEncoder(field, loader.load(field, options), options)
        for field, options in options_by_field.items()
    }


def load_chat(field: str, options: Tokenization, chat: Chat) -> tuple[FieldEncoder, ChatEncoder]:
    """Return the encoders of a conversation `field`, whose ids are those of transformers."""
    if options.prefix or options.bos_id is not None:
        raise OptionError("A chat template renders all of the text. Omit prefix and bos_id.")
    user_tokens = (*options.added_tokens, *options.added_special_tokens)
    source = options.source
    loaded = None
    if isinstance(source, str | os.PathLike):
        files = TokenizerFiles(os.fspath(source).removeprefix(_TRANSFORMERS_PREFIX))
        needs_transformers = os.fspath(source).startswith(_TRANSFORMERS_PREFIX)
        if not (needs_transformers or user_tokens or options.src_lang or options.tgt_lang):
            loaded = load_chat_tokenizer(files)
        if not loaded:
            source = load_pretrained(str(files.directory or files.source), "A chat template")
    if loaded:
        tokenizer, template_config = loaded
        _check_options_unset(tokenizer.name, options, "dictionary", "lowercase", "split")
        field_tokenizer = FieldTokenizer(tokenizer, *tokenizer.get_affixes())
        field_encoder = FieldEncoder(field, field_tokenizer, options)
    else:
        field_encoder, template_config = _convert_chat_tokenizer(source, field, options)
    chat_encoder = ChatEncoder(
        template_config, field_encoder.tokenizer, chat, options.control_tokens, user_tokens
    )
    return field_encoder, chat_encoder


def _convert_chat_tokenizer(
    pretrained: Any, field: str, options: Tokenization
) -> tuple[FieldEncoder, TemplateConfig]:
    if not hasattr(pretrained, "chat_template"):
        raise OptionError(
            "Chats need a tokenizer's directory, its Hub name, or a transformers tokenizer."
        )
    field_tokenizer = _TokenizerLoader().load(field, replace(options, source=pretrained))
    tokenizer = field_tokenizer.tokenizer
    # An engine reconfigures its backend, so it must not get that of the user's object.
    is_private = pretrained is not options.source
    is_modified = options.added_tokens or options.added_special_tokens or has_dropout(pretrained)
    if isinstance(tokenizer, JsonTokenizer) and is_private and not is_modified:
        tokenizer.engine = Engine(pretrained.backend_tokenizer, tokenizer.name)
    return FieldEncoder(field, field_tokenizer, options), get_template_config(pretrained)


def has_chat_template(source: str) -> bool:
    """Return whether `source` is a directory or Hub repository with a chat template."""
    files = TokenizerFiles(source.removeprefix(_TRANSFORMERS_PREFIX))
    return not files.file and bool(files.config.get("chat_template") or files.find(TEMPLATE_FILE))


class _TokenizerLoader:
    """Loads the tokenizers of several fields, and each distinct source only once."""

    def __init__(self) -> None:
        self._open_files = cache(TokenizerFiles)
        self._load_pretrained = cache(load_pretrained)
        self._tokenizer_by_key: dict[str, Tokenizer] = {}

    def load(self, field: str, options: Tokenization) -> FieldTokenizer:
        source = options.source
        if isinstance(source, Vocabulary):
            tokenizer = _make_word_tokenizer(source, "vocabulary", field, options)
            return self._attach_affixes(tokenizer, options)
        # Duck typing, so that other tokenizers do not import transformers.
        if hasattr(source, "convert_tokens_to_ids"):
            name = os.path.basename(source.name_or_path) or type(source).__name__
            return self._convert_pretrained(source, name, field, options)
        if not isinstance(source, str | os.PathLike):
            raise OptionError(
                f"A {type(source).__name__} is not a tokenizer that shardstream supports. Pass a "
                "path, a Hub name, a Vocabulary or a transformers tokenizer."
            )
        source = os.fspath(source)
        files = self._open_files(source.removeprefix(_TRANSFORMERS_PREFIX))
        has_languages = options.src_lang or options.tgt_lang or files.family.startswith(FAMILIES)
        # Only transformers knows which language tokens each side of these models gets.
        if has_languages or source.startswith(_TRANSFORMERS_PREFIX):
            pretrained = self._load_pretrained(str(files.directory or files.source))
            return self._convert_pretrained(pretrained, files.name, field, options)
        return self._attach_affixes(_load_from_files(files, field, options), options)

    def _convert_pretrained(
        self, pretrained: Any, name: str, field: str, options: Tokenization
    ) -> FieldTokenizer:
        _check_options_unset(name, options, "dictionary", "lowercase", "split")
        field_tokenizer = convert_pretrained(pretrained, name, field, options)
        return field_tokenizer._replace(tokenizer=self._deduplicate(field_tokenizer.tokenizer))

    def _deduplicate(self, tokenizer: Tokenizer) -> Tokenizer:
        # Other tokenizers with equal keys may differ, since their splitters are not stored.
        if isinstance(tokenizer, JsonTokenizer):
            return self._tokenizer_by_key.setdefault(tokenizer.key, tokenizer)
        return tokenizer

    def _attach_affixes(self, tokenizer: Tokenizer, options: Tokenization) -> FieldTokenizer:
        _check_options_unset(tokenizer.name, options, "src_lang", "tgt_lang")
        tokenizer = self._deduplicate(tokenizer)
        prefix, suffix = tokenizer.get_affixes()
        # A multilingual tokenizer.json has the language that was set when it was saved.
        for token, token_id in tokenizer.get_special_tokens().items():
            if token_id in prefix + suffix and _LANGUAGE_TOKEN.fullmatch(token):
                raise InputError(
                    f"{tokenizer.name} would mark both sides as {token!r}.",
                    remedy="Pass the model's directory or Hub name, with "
                    f"{format_option('src_lang')} and {format_option('tgt_lang')}.",
                )
        return FieldTokenizer(tokenizer, prefix, suffix)


def _check_options_unset(name: str, options: Tokenization, *option_names: str) -> None:
    """Raise OptionError if any of `option_names` is set, since the tokenizer would ignore it."""
    for option_name in option_names:
        if getattr(options, option_name) is not None:
            raise OptionError(f"{option_name} does not apply to the tokenizer {name}. Omit it.")


def _load_from_files(files: TokenizerFiles, field: str, options: Tokenization) -> Tokenizer:
    name = files.name
    local_path = files.file or files.directory
    if local_path and is_vocabulary(local_path):
        return _make_word_tokenizer(Vocabulary.load(local_path), name, field, options)
    path = files.find_main_file(
        "tokenizer.json", f"{field}.model", *_MODEL_FILES, "vocab.txt", _GPT2_FILES[0]
    )
    with path.open("rb") as file:
        check_not_lfs_pointer(file.read(100), name)
    # Other toolkits use each of these names too, but not both.
    if path.name in _GPT2_FILES and all(map(files.find, _GPT2_FILES)):
        return _load_gpt2(path.parent, name, options)
    if path.suffix in (".yml", ".yaml") or (path.suffix == ".json" and is_token_mapping(path)):
        return _make_word_tokenizer(Vocabulary.load(path), name, field, options)
    if path.suffix in (".model", ".spm"):
        return _load_sentencepiece(path, name, field, options)
    if path.suffix != ".json":
        return _load_text_file(path, files, field, options)
    _check_options_unset(name, options, "dictionary", "lowercase", "split")
    data = path.read_bytes()
    if options.added_tokens or options.added_special_tokens:
        spec = parse_spec(data, name)
        spec = add_tokens(spec, options.added_tokens, options.added_special_tokens)
        data = json.dumps(spec).encode()
    return JsonTokenizer(data, name, files.roles)


def _load_gpt2(directory: Path, name: str, options: Tokenization) -> Tokenizer:
    _check_options_unset(name, options, "dictionary", "lowercase", "split")
    vocabulary_file, merges_file = _GPT2_FILES
    tokens = read_token_mapping(directory / vocabulary_file)
    spec = make_gpt2_spec(tokens, read_all_lines(directory / merges_file))
    spec = add_tokens(spec, options.added_tokens, options.added_special_tokens)
    return JsonTokenizer(json.dumps(spec).encode(), name)


def _load_sentencepiece(path: Path, name: str, field: str, options: Tokenization) -> Tokenizer:
    _check_options_unset(name, options, "lowercase", "split")
    if options.dictionary is None:
        return SentencePieceTokenizer(
            path.read_bytes(), name, options.added_tokens, options.added_special_tokens
        )
    # The model only splits the text. The ids are the dictionary's.
    model = SentencePieceTokenizer(path.read_bytes(), name)
    method = f"sentencepiece {model.key}"
    return _make_piece_tokenizer(model.split_pieces, method, None, name, field, options)


def _load_text_file(
    path: Path, files: TokenizerFiles, field: str, options: Tokenization
) -> Tokenizer:
    """Load a token list, BPE codes or a BERT vocab.txt, which only their content distinguishes."""
    name = files.name
    lines = [line.rstrip(" \t") for line in read_all_lines(path)]
    first_lines = lines[:100] or [""]
    # A BERT vocab.txt can start like a token list, and fastBPE codes look like a dict.txt.
    is_bert = "[UNK]" in lines and "<unk>" not in lines
    is_fastbpe = is_fastbpe_format(first_lines)
    has_bert_template = "[CLS]" in lines or "[SEP]" in lines
    is_bare_list = is_bare_token_list(lines) and not has_bert_template
    if is_bare_list or (is_token_list(first_lines) and not (is_fastbpe or is_bert)):
        return _make_word_tokenizer(Vocabulary.load(path), name, field, options)

    has_codes_header = first_lines[0].startswith("#version:")
    if has_codes_header or is_fastbpe or all(line.count(" ") == 1 for line in first_lines):
        _check_options_unset(name, options, "lowercase", "split")
        if 10 * sum(line.startswith("Ġ") for line in lines) > len(lines):
            raise InputError(
                f"{name} holds only the merges of a byte-level tokenizer. Pass the model's "
                f"tokenizer.json, or a directory with GPT-2's {' and '.join(_GPT2_FILES)}."
            )
        codes = BpeCodes(lines, name)
        method = "codes " + compute_hex_hash("\n".join(lines).encode())
        return _make_piece_tokenizer(codes, method, codes.list_pieces(), name, field, options)

    _check_options_unset(name, options, "dictionary", "split")
    lowercase = options.lowercase
    if lowercase is None:
        lowercase = files.config.get("do_lower_case")
    spec = make_bert_spec(lines, lowercase, name)
    spec = add_tokens(spec, options.added_tokens, options.added_special_tokens)
    return JsonTokenizer(json.dumps(spec).encode(), name, files.roles)


def _make_word_tokenizer(
    vocabulary: Vocabulary, name: str, field: str, options: Tokenization
) -> Tokenizer:
    _check_options_unset(name, options, "dictionary")
    split = options.split or vocabulary.split
    lowercase = options.lowercase
    if lowercase is None:
        lowercase = vocabulary.lowercase
    method = split if isinstance(split, str) else "function"
    if lowercase:
        method += " lowercase"
    namespace = vocabulary.get_field_namespace(field)
    splitter = make_word_splitter(split, lowercase)
    return LookupTokenizer(
        namespace, splitter, method, name, options.added_tokens, options.added_special_tokens
    )


def _make_piece_tokenizer(
    splitter: Splitter,
    method: str,
    pieces: list[str] | None,
    name: str,
    field: str,
    options: Tokenization,
) -> Tokenizer:
    """Take the ids from `options.dictionary` or, if there is none, from the order of `pieces`."""
    vocabulary = options.dictionary
    if vocabulary is None:
        vocabulary = Vocabulary()
        vocabulary.extend(pieces or ())
    elif not isinstance(vocabulary, Vocabulary):
        vocabulary = Vocabulary.load(vocabulary)
    namespace = vocabulary.get_field_namespace(field)
    return LookupTokenizer(
        namespace, splitter, method, name, options.added_tokens, options.added_special_tokens
    )
