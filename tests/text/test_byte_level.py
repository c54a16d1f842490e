"""gigatoken gives the ids of the tokenizers library, or is not used."""

import json
import random
import sys
import unicodedata
from itertools import product

import pyarrow as pa
import pytest

from shardstream import ShardstreamError
from shardstream.text import byte_level
from shardstream.text.json_tokenizer import Engine, JsonTokenizer
from shardstream.text.specs import make_added_token
from tests.text.test_json_tokenizer import make_unusual_texts

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
GPT2_STEP = {**BYTE_LEVEL, "use_regex": True}
DIGITS_STEP = {"type": "Digits", "individual_digits": True}


def make_split_steps(pattern, behavior="Isolated"):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
    return [split, {**BYTE_LEVEL, "use_regex": False}]


PRE_TOKENIZERS = [[GPT2_STEP], [DIGITS_STEP, GPT2_STEP]]
PRE_TOKENIZERS += map(make_split_steps, byte_level.SPLIT_PATTERNS)


def make_spec(steps=(GPT2_STEP,), added_tokens=(), normalizer=None, **model_options):
    """Return a tokenizer whose merges cross most boundaries, so that a wrong split changes ids."""
    # As in SmolLM2, one byte has no token.
    tokens = [token for token in byte_level._BYTE_TOKENS if token != "Ą"]
    ascii_tokens = "ĠĊčĉaAsStre1'.<|/"
    pairs = {*product(ascii_tokens, tokens), *product(tokens, ascii_tokens)}
    pairs |= {("aa", "a"), ("a", "aa"), ("ĠĠ", "Ġ")}
    merges = sorted(pairs)
    # Ids are not in the order of the merges, and two merges give one token.
    tokens += dict.fromkeys(map("".join, merges))
    random.Random(0).shuffle(merges)
    tokens.append("House")  # no merge gives this token
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return {
        "version": "1.0",
        "added_tokens": [
            make_added_token(content, token_id, False) | options
            for token_id, (content, options) in enumerate(added_tokens, len(tokens))
        ],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer if len(steps) > 1 else steps[0],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **model_options},
    }


@pytest.fixture(autouse=True)
def _load_for_any_text(monkeypatch):
    monkeypatch.setattr(byte_level, "MIN_BYTES_PER_TOKEN", 0)


def check_ids(spec, texts, matches_special_tokens=False):
    """Assert that all ids are the library's, and that gigatoken computed some of them."""
    engine = Engine(json.dumps(spec), "test")
    library_texts = set()

    def encode_with_library(batch):
        library_texts.update(batch)
        return engine.encode(batch, matches_special_tokens)

    spec = json.loads(json.dumps(spec))
    assert byte_level.is_byte_level(spec)
    encoder = byte_level.ByteLevelEncoder(spec, encode_with_library, "test", matches_special_tokens)
    actual, expected = (
        pa.LargeListArray.from_arrays(column.bounds, column.values).to_pylist()
        for column in (
            encoder.encode(pa.array(texts)),
            engine.encode(texts, matches_special_tokens),
        )
    )
    assert [
        text for text, *rows in zip(texts, actual, expected, strict=True) if rows[0] != rows[1]
    ] == []
    assert library_texts != set(texts)


def make_character_texts(stride):
    """Return a text for each `stride`th assigned character, with neighbors of each class."""
    characters = map(chr, [*range(0x250), *range(0x250, sys.maxunicode, stride)])
    return [
        "_'s a_A 1_1 __._a'_t\n_  _".replace("_", character)
        for character in characters
        if unicodedata.category(character) not in ("Cn", "Co", "Cs")
    ]


@pytest.mark.parametrize("steps", PRE_TOKENIZERS)
def test_each_pre_tokenizer_gives_the_library_ids(steps):
    texts = [*make_unusual_texts(600), *make_character_texts(499), "\U0010ffff", "a\x04b", "aaa"]
    check_ids(make_spec(steps), texts)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_normalization_and_ignore_merges_give_the_library_ids(ignore_merges):
    spec = make_spec(normalizer={"type": "NFC"}, ignore_merges=ignore_merges)
    texts = ["House", "a.House", "e\u0301", "\u212b", "a\u0301\u0323", "a\u1df6\u0323", "é"]
    check_ids(spec, [*texts, *make_unusual_texts(600)])


@pytest.mark.parametrize("matches_special_tokens", [False, True])
@pytest.mark.parametrize("steps", PRE_TOKENIZERS[:2])
def test_added_tokens_give_the_library_ids(steps, matches_special_tokens):
    raw = {"normalized": False}
    tokens = {
        "<s>": {"special": True, **raw},
        "<s>a": raw,
        "<t1>": raw,
        "<t1><": raw,
        "a<t": {},
        "   ": {},
        "1a1": raw,
        "<l>": {"lstrip": True, **raw},
        "<r>": {"rstrip": True, "special": True, **raw},
        "word": {"single_word": True, **raw},
        "<é>": raw,
    }
    rng = random.Random(0)
    parts = [*tokens, *"aa  11<>\n"]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 5))) for _ in range(2000)]
    check_ids(make_spec(steps, tokens.items()), texts, matches_special_tokens)


def test_gaps_in_ids_and_tokens_of_other_characters_give_the_library_ids():
    spec = make_spec(added_tokens=[("<s>", {"id": 90_000}), ("<t>", {"id": 70_000})])
    spec["model"]["vocab"] |= {"\u4e2d": 80_000, " a": 80_001}
    engine = Engine(json.dumps(spec), "test")
    texts = ["a<s>a<t>", "\u4e2d a"] * 50
    tokenizer = JsonTokenizer(json.dumps(spec).encode(), "test")
    assert tokenizer.encode(pa.array(texts)).values.tolist() == engine.encode(texts).values.tolist()


def test_reloading_does_not_change_ids(monkeypatch):
    monkeypatch.setattr(byte_level, "MAX_BYTES_PER_LOAD", 1)
    tokenizer = JsonTokenizer(json.dumps(make_spec()).encode(), "test")
    texts = make_unusual_texts(100)
    expected = tokenizer.engine.encode(texts).values.tolist()
    for _ in range(2):
        assert tokenizer.encode(pa.array(texts)).values.tolist() == expected


@pytest.mark.parametrize(
    "spec_options",
    [
        {"steps": make_split_steps(byte_level.SPLIT_PATTERNS[0], behavior="Removed")},
        {"steps": [{**GPT2_STEP, "add_prefix_space": True}]},
        {"normalizer": {"type": "Lowercase"}},
        {"end_of_word_suffix": "</w>"},
    ],
)
def test_unknown_components_are_left_to_the_library(spec_options):
    assert not byte_level.is_byte_level(make_spec(**spec_options))


def test_wrong_ids_are_replaced_at_first_and_raise_later(monkeypatch):
    data = json.dumps(make_spec()).encode()
    texts = pa.array(["a tree"] * 50)
    started = JsonTokenizer(data, "test")
    expected = started.encode(texts).values.tolist()
    encode = byte_level._GigatokenEngine.encode
    monkeypatch.setattr(
        byte_level._GigatokenEngine, "encode", lambda self, _: encode(self, pa.array(["a"] * 50))
    )
    assert JsonTokenizer(data, "test").encode(texts).values.tolist() == expected
    with pytest.raises(ShardstreamError, match="SHARDSTREAM_NO_GIGATOKEN=1"):
        started.encode(texts)
    monkeypatch.setenv("SHARDSTREAM_NO_GIGATOKEN", "1")
    monkeypatch.delattr(byte_level, "_GigatokenEngine")
    assert JsonTokenizer(data, "test").encode(texts).values.tolist() == expected
