"""Checks that the ids of a dataset mean the same to a model and to its tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from shardstream.errors import InputError, OptionError
from shardstream.format.schema import TARGET
from shardstream.integrations.model.description import DataDescription
from shardstream.text.files import TokenizerFiles
from shardstream.text.tokenizer import Tokenizer


def load_model_tokenizer(model: Any) -> Any:
    """Return the tokenizer of the checkpoint that `model` was loaded from, or None."""
    name = model.config.name_or_path
    if not name:
        return None
    try:
        files = TokenizerFiles(name)
    except InputError:  # the directory no longer exists
        return None
    try:
        # Without these files, AutoTokenizer builds an empty tokenizer from the model's config.
        if not (files.find("tokenizer_config.json") or files.find("tokenizer.json")):
            return None
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(
            f"The tokenizer of {name} cannot be loaded to compare it with the dataset's ({error}). "
            "Pass it to prepare_model as tokenizer, or to a trainer as processing_class."
        ) from error
    # A config with a smaller vocab_size describes a new model, which only borrows the architecture.
    if tokenizer.vocab_size > (_count_input_ids(model) or tokenizer.vocab_size):
        return None
    return tokenizer


def match_vocabulary(tokenizer: Any, data: DataDescription, model: Any) -> None:
    """Raise unless the data's ids are `tokenizer`'s. Add the tokens that the data appends to it."""
    if not data.tokenizers:
        return
    vocabulary = tokenizer.get_vocab()
    errors = []
    for stored in data.tokenizers.values():
        mismatch = _find_mismatch(stored, tokenizer, vocabulary)
        if mismatch:
            errors.append((stored, mismatch))
        else:
            _add_tokens(stored, tokenizer)
    # An encoder and a decoder may have different vocabularies, and `tokenizer` is one of them.
    is_encoder_decoder = model is not None and model.config.is_encoder_decoder
    if not errors or (is_encoder_decoder and len(errors) < len(data.tokenizers)):
        return
    stored, mismatch = errors[0]
    name = tokenizer.name_or_path or type(tokenizer).__name__
    raise OptionError(
        f"The vocabularies differ: the dataset was written with {stored.name} ({stored.size:,} "
        f"ids), and the model's tokenizer is {name} ({len(tokenizer):,} ids). {mismatch} Write the "
        "dataset with the model's tokenizer. If the model is to learn the dataset's vocabulary, "
        'pass that tokenizer, or pass none and set model.config.name_or_path = "".'
    )


def _find_mismatch(stored: Tokenizer, tokenizer: Any, vocabulary: dict[str, int]) -> str:
    """Describe the first id that is another token in `tokenizer` than in `stored`, or return ""."""
    size = len(tokenizer)
    for token_id, token in enumerate(stored.list_tokens()):
        if token is None or token == f"<unused-{token_id}>" or vocabulary.get(token) == token_id:
            continue
        if token_id >= size and token not in vocabulary:  # an added token
            continue
        expected = tokenizer.convert_ids_to_tokens(token_id) if token_id < size else None
        if token != expected:
            return f"Id {token_id} is {token!r} in the dataset, and {expected!r} in the tokenizer."
    return ""


def _add_tokens(stored: Tokenizer, tokenizer: Any) -> None:
    size = len(tokenizer)
    if stored.size <= size:
        return
    special_tokens = stored.get_special_tokens()
    for token_id, token in enumerate(stored.list_tokens()[size:], size):
        if token is None or token == f"<unused-{token_id}>":
            continue
        if tokenizer.convert_tokens_to_ids(token) != token_id:
            tokenizer.add_tokens([token], special_tokens=token in special_tokens)
        actual_id = tokenizer.convert_tokens_to_ids(token)
        if actual_id != token_id:
            raise OptionError(
                f"The vocabularies differ: {token!r} has id {token_id} in the dataset, and "
                f"{actual_id} in the tokenizer. Write the dataset with the model's tokenizer."
            )


def check_embedding_size(model: Any, data: DataDescription) -> None:
    """Raise if the data can hold an id for which `model` has no embedding."""
    for field in data.fields:
        id_count = _count_input_ids(model)
        if model.config.is_encoder_decoder and field.name == TARGET:
            id_count = getattr(model.get_output_embeddings(), "out_features", None)
        if not id_count:
            continue
        used_ids = [*field.prefix, *field.suffix]
        stored = data.tokenizers.get(field.tokenizer or "")
        # Some tokenizers end in special tokens that their models lack, such as an image token.
        if stored and stored.size > id_count:
            special_ids = set(stored.get_special_tokens().values())
            if not special_ids.issuperset(range(id_count, stored.size)):
                used_ids.append(stored.size - 1)
        max_id = max(used_ids, default=0)
        if max_id >= id_count:
            raise OptionError(
                f"The vocabularies differ: the field {field.name!r} has ids up to {max_id:,}, but "
                f"{type(model).__name__} has {id_count:,} embeddings. Write the dataset with the "
                f"model's tokenizer or, if you added tokens, call "
                f"model.resize_token_embeddings({max_id + 1})."
            )


def _count_input_ids(model: Any) -> int | None:
    try:
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    except NotImplementedError:  # its input is not text
        return None
