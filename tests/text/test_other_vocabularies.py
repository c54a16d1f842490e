"""Other toolkits' vocabularies, and learning a lossless one."""

import json

import pytest
import sentencepiece

from shardstream import Corpus, InputError, OptionError, Tokenization, learn_subwords
from tests.processes import run_command
from tests.support import read_samples, write_samples

TOKEN_IDS = {"</s>": 0, "<unk>": 1, "no": 2, "it": 3}


@pytest.mark.parametrize(
    ("name", "content", "expected_ids"),
    [
        ("opennmt.vocab", "no\t9\nit\t8\n", [5, 4, 0, 3]),
        ("opennmt-tf.txt", "<blank>\n<s>\n</s>\nno\nit\n", [4, 3, 5, 2]),
        ("plain.txt", "<unk>\n<pad>\n<s>\n</s>\nno\nit\n", [5, 4, 0, 3]),
        ("spm.vocab", "<unk>\t0\n<s>\t0\n</s>\t0\nno\t-3.1\nit\t-4\n", [4, 3, 0, 2]),
        ("sockeye.json", json.dumps(TOKEN_IDS, indent=4), [3, 2, 1, 0]),
        ("marian.yml", '</s>: 0\n<unk>: 1\nno: 2\n"it": 3\n', [3, 2, 1, 0]),
        (
            "dict.txt",
            "<unk> 0 #fairseq:overwrite\n</s> 0 #fairseq:overwrite\nno 9\nit 8\n",
            [7, 6, 3, 2],
        ),
    ],
)
def test_ids_match_the_toolkit(tmp_path, name, content, expected_ids):
    (tmp_path / name).write_text(content)
    url = write_samples(tmp_path / "out", [{"src": "it no other"}], tokenizer=tmp_path / name)
    assert read_samples(url) == [{"src": expected_ids}]


def test_byte_level_vocabulary_without_merges_is_rejected(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"<s>": 0, "<unk>": 1, "Ġit": 2}))
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        write_samples(tmp_path / "out", [{"src": "it"}], tokenizer=tmp_path / "vocab.json")


def test_fastbpe_codes_are_not_read_as_a_dictionary(tmp_path):
    (tmp_path / "codes").write_text("l o 9\nlo w</w> 8\n")
    (tmp_path / "dict").write_text("low 9\nlo@@ 8\nw@@ 7\ns 6\n")
    tokenizer = Tokenization(tmp_path / "codes", dictionary=tmp_path / "dict")
    url = write_samples(tmp_path / "out", [{"src": "low lows"}], tokenizer=tokenizer)
    assert read_samples(url) == [{"src": [4, 5, 6, 7, 2]}]


@pytest.mark.parametrize(
    ("name", "marked_text"),
    [("google-t5/t5-small", "Hi</s>"), ("google-bert/bert-base-cased", "[CLS] Hi [SEP]")],
)
def test_special_tokens_in_the_text_are_not_duplicated(tmp_path, name, marked_text):
    url = write_samples(
        tmp_path,
        [{"src": "Hi"}, {"src": marked_text}],
        tokenizer=Tokenization(name, control_tokens=True),
    )
    first, second = read_samples(url)
    assert first == second


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("size", [60, 600])
def test_learned_vocabulary_round_trips_text(tmp_path, kind, size):
    lines = [f" می\u200cروم  {index} m² ½ …，好 " for index in range(30)]  # noqa: RUF001
    (tmp_path / "a").write_text("\n".join(lines))
    run_command("vocab", tmp_path / "v", "--src", tmp_path / "a", "--size", size, "--kind", kind)
    # Only the larger size allows byte fallback.
    if size > 300:
        lines.append("unseen\t😀")
    samples = [{"src": line} for line in lines]
    url = write_samples(tmp_path / "out", samples, tokenizer=tmp_path / "v")
    output_lines = run_command("head", url, "-n99", "--json").split("\n")[:-1]
    assert [json.loads(line)["src"] for line in output_lines] == lines


def test_normalize_option_applies_nfkc_and_collapses_spaces(tmp_path):
    learn_subwords(Corpus.records([{"src": "m²  2"}]), tmp_path, normalize=True)
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert model.decode(model.encode("m²  2")) == "m2 2"


def test_temperature_gives_a_small_corpus_more_pieces(tmp_path):
    def count_uppercase_pieces(temperature):
        learn_subwords(corpus, tmp_path, size=60, byte_fallback=False, temperature=temperature)
        model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
        return sum(model.id_to_piece(token_id).isupper() for token_id in range(len(model)))

    for name, word_count, letters in (("large", 3000, "abcdefgh"), ("small", 60, "ABCDEFGH")):
        octal_numbers = [f"{index * 997 % 4096:04o}" for index in range(word_count)]
        words = ["".join(letters[int(digit)] for digit in number) for number in octal_numbers]
        (tmp_path / name).write_text("\n".join(words))
    corpus = Corpus.parallel([tmp_path / "large", tmp_path / "small"])
    assert count_uppercase_pieces(100) > count_uppercase_pieces(1) + 10
    with pytest.raises(OptionError, match="several files"):
        learn_subwords(Corpus.parallel(tmp_path / "large"), tmp_path, temperature=5)
