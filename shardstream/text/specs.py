"""Builds and edits a spec: the parsed JSON of a `tokenizer.json`.

Functions that take a spec and return one modify it in place. The result loads in tokenizers 0.x
and 1.x.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from shardstream.errors import InputError
from shardstream.text.tokenizer import SubwordModel

Spec = dict[str, Any]
_REQUIRED_BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]")
_SPECIAL_BERT_TOKENS = ("[PAD]", *_REQUIRED_BERT_TOKENS, "[MASK]")
_GPT2_EOS = "<|endoftext|>"
# Also matches a vocabulary entry. It only avoids parsing the files that have no dropout.
_DROPOUT_SETTING = re.compile(r'"dropout"\s*:\s*\d')


def parse_spec(data: bytes, name: str) -> Spec:
    """Parse the bytes of a `tokenizer.json`. `name` identifies the file in an error."""
    try:
        spec: Spec = json.loads(data)
        # Raises unless the model is a JSON object.
        spec["model"].keys()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} is not a tokenizer.json ({error!r:.100}). Check the file."
        ) from error
    spec.setdefault("added_tokens", [])
    return spec


def _flatten_steps(component: Spec | None, children_key: str) -> list[Spec]:
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    children = component[children_key]
    return [step for child in children for step in _flatten_steps(child, children_key)]


def list_normalizers(spec: Spec) -> list[Spec]:
    """Return the spec's normalizers in order, with sequences flattened."""
    return _flatten_steps(spec.get("normalizer"), "normalizers")


def list_pre_tokenizers(spec: Spec) -> list[Spec]:
    """Return the spec's pre-tokenizers in order, with sequences flattened."""
    return _flatten_steps(spec.get("pre_tokenizer"), "pretokenizers")


def disable_dropout(spec_json: str) -> str:
    """Return the text of a `tokenizer.json` without BPE dropout, which makes the ids random."""
    if not _DROPOUT_SETTING.search(spec_json):
        return spec_json
    spec = json.loads(spec_json)
    if not spec["model"].get("dropout"):
        return spec_json
    spec["model"]["dropout"] = None
    return json.dumps(spec)


def make_added_token(content: str, token_id: int, is_special: bool) -> Spec:
    """Return an entry for a spec's `added_tokens`."""
    return {
        "id": token_id,
        "content": content,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": not is_special,
        "special": is_special,
    }


def make_bert_spec(tokens: Sequence[str], lowercase: bool | None, name: str) -> Spec:
    """Return the spec of a BERT vocab.txt.

    Args:
        tokens: The file's lines.
        lowercase: Whether to lowercase text. With None, it is inferred from `tokens`.
        name: Identifies the file in an error.
    """
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    for token in _REQUIRED_BERT_TOKENS:
        if token not in ids:
            raise InputError(
                f"{name} is not a supported tokenizer file: as a BERT vocab.txt it lacks {token}, "
                "and its lines are neither `token count` nor BPE codes."
            )
    if lowercase is None:
        # The file does not record casing, but only a cased vocabulary has capitalized words.
        words = (token for token in tokens if token.isalpha() and token.isascii())
        lowercase = not any(word.istitle() for word in words)
    # Key order matters: the hash of this JSON identifies the tokenizer in a dataset.
    return {
        "version": "1.0",
        "added_tokens": [
            make_added_token(token, ids[token], is_special=True)
            for token in _SPECIAL_BERT_TOKENS
            if token in ids
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def make_gpt2_spec(tokens: Sequence[str], merge_lines: Sequence[str]) -> Spec:
    """Return the spec of GPT-2's original files.

    Args:
        tokens: The tokens of encoder.json, in the order of their ids.
        merge_lines: The lines of vocab.bpe.
    """
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [line.split(" ") for line in merge_lines if line and not line.startswith("#version")]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    # Key order matters: the hash of this JSON identifies the tokenizer in a dataset.
    spec: Spec = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
    return add_tokens(spec, (), [_GPT2_EOS])


def add_tokens(spec: Spec, plain_tokens: Sequence[str], special_tokens: Sequence[str]) -> Spec:
    """Give new tokens the next free ids, `plain_tokens` first. Known tokens keep their ids."""
    model_ids = spec["model"]["vocab"]
    if isinstance(model_ids, list):
        # A Unigram model lists (piece, score) pairs in the order of their ids.
        model_ids = {piece: token_id for token_id, (piece, _) in enumerate(model_ids)}
    added_ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
    next_id = 1 + max([*model_ids.values(), *added_ids.values()])
    for token in dict.fromkeys((*plain_tokens, *special_tokens)):
        if token in added_ids:
            continue
        token_id = model_ids.get(token, next_id)
        spec["added_tokens"].append(make_added_token(token, token_id, token in special_tokens))
        if token not in model_ids:
            next_id += 1
    return spec


def make_tokens_plain(spec: Spec, tokens: Collection[str]) -> Spec:
    """Turn the special `tokens` into plain added tokens, which are always matched in text."""
    for token in spec["added_tokens"]:
        token["special"] = token.get("special", False) and token["content"] not in tokens
    return spec


def disable_tokens(spec: Spec, tokens: Collection[str]) -> Spec:
    """Prefix `tokens` with a private use character, so that no text matches them."""
    return rename_tokens(spec, {token: f"\U0010fffd{token}" for token in tokens})


def rename_tokens(spec: Spec, new_names: Mapping[str, str]) -> Spec:
    """Replace the text of the tokens in `new_names`. No id changes."""
    model = spec["model"]
    if model.get("unk_token") in new_names:
        model["unk_token"] = new_names[model["unk_token"]]
    for token in spec["added_tokens"]:
        token["content"] = new_names.get(token["content"], token["content"])
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        model["vocab"] = [[new_names.get(piece, piece), score] for piece, score in vocabulary]
    else:
        model["vocab"] = {
            new_names.get(piece, piece): token_id for piece, token_id in vocabulary.items()
        }
    if "merges" in model:
        # The library rejects a merge whose inputs or result are not in the vocabulary.
        model["merges"] = [
            pair
            for pair in _iter_merges(model)
            if new_names.keys().isdisjoint((*pair, "".join(pair)))
        ]
    return spec


def _iter_merges(model: Spec) -> Iterator[list[str]]:
    for merge in model["merges"]:
        # Older files store a merge as one string.
        yield merge.split(" ") if isinstance(merge, str) else merge


def extract_subword_model(spec: Spec) -> SubwordModel | None:
    """Return the spec's Unigram or BPE model, or None for any other type of model."""
    model = spec["model"]
    vocabulary = model["vocab"]
    added_tokens = {token["content"] for token in spec["added_tokens"]}
    if isinstance(vocabulary, list):
        # Only learned pieces have a negative score.
        piece_ids = {
            piece: token_id
            for token_id, (piece, score) in enumerate(vocabulary)
            if score < 0 and piece not in added_tokens
        }
        return SubwordModel(piece_ids, [score for _, score in vocabulary])
    if "merges" not in model:
        return None
    continuation_prefix = model.get("continuing_subword_prefix") or ""
    piece_ids = {
        piece: token_id for piece, token_id in vocabulary.items() if piece not in added_tokens
    }
    merges = []
    for left, right in _iter_merges(model):
        merged = left + right.removeprefix(continuation_prefix)
        if left in piece_ids and right in piece_ids and merged in piece_ids:
            merges.append((piece_ids[left], piece_ids[right], piece_ids[merged]))
    return SubwordModel(piece_ids, merges=merges)
