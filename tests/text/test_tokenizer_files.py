"""Saved dropout, GPT-2's original files and bare token lists, under tokenizers 0.x and 1.x."""

import json

import pytest

from shardstream import InputError, ShardDataset, Vocabulary
from tests.support import read_samples, write_samples
from tests.text.test_json_tokenizer import GPT2, encode_with_library, read_tokenizer_json

TEXTS = ["Tokenization shouldn't be random.", "Grüße,  世界 #1\n2"]


def write_texts(path, texts, tokenizer):
    write_samples(path, [{"src": text} for text in texts], tokenizer=tokenizer)
    return [sample["src"] for sample in read_samples(path)]


def encode_with_gpt2(texts):
    return [[*ids, 50256] for ids in encode_with_library(read_tokenizer_json(GPT2), texts)]


def test_saved_dropout_is_ignored(tmp_path):
    spec = json.loads(read_tokenizer_json(GPT2))
    spec["model"]["dropout"] = 0.9
    (tmp_path / "dropout.json").write_text(json.dumps(spec))
    texts = TEXTS * 4
    assert write_texts(tmp_path / "out", texts, tmp_path / "dropout.json") == encode_with_gpt2(
        texts
    )


def test_gpt2_original_files_give_the_ids_of_its_tokenizer_json(tmp_path):
    model = json.loads(read_tokenizer_json(GPT2))["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    directory = tmp_path / "124M"
    directory.mkdir()
    (directory / "vocab.bpe").write_text("\n".join(["#version: 0.2", *merges, ""]))
    with pytest.raises(InputError, match=r"only the merges.*encoder\.json"):
        write_texts(tmp_path / "out", TEXTS, directory / "vocab.bpe")

    (directory / "encoder.json").write_text(json.dumps(model["vocab"]))
    expected = encode_with_gpt2(TEXTS)
    assert write_texts(tmp_path / "a", TEXTS, directory) == expected
    assert write_texts(tmp_path / "b", TEXTS, directory / "vocab.bpe") == expected
    assert ShardDataset(tmp_path / "b").decode(expected[1]) == TEXTS[1]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("the cat sat", [1, 2, 0, 3, 4]),
        ("<pad> the cat sat", [2, 3, 1, 4, 5]),
        ("[PAD] [UNK] the cat sat <eos>", [3, 4, 2, 1, 5]),
    ],
)
def test_bare_token_list_numbers_its_lines(tmp_path, lines, expected):
    path = tmp_path / "vocab.txt"
    path.write_text(lines.replace(" ", "\n") + "\n")
    assert write_texts(tmp_path / "out", ["cat sat the mat"], path) == [expected]
    assert Vocabulary.load(path)["tokens"].id("cat") == expected[0]


def test_word_list_with_a_repeated_line_is_not_a_vocabulary(tmp_path):
    (tmp_path / "words.txt").write_text("the\ncat\nthe\n")
    with pytest.raises(InputError, match="line 3: 'the' repeats"):
        write_texts(tmp_path / "out", ["the cat"], tmp_path / "words.txt")
