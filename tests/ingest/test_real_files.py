"""Real corpora, with the answers that come with them."""

import json
import shutil
import zipfile
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from shardstream import Corpus, InputError, ShardDataset, Tokenization, Vocabulary
from tests.processes import run_cli
from tests.support import read_corpus_rows, read_samples, write_corpus

SENTENCES = {"src": "sentence1", "tgt": "sentence2"}


@pytest.mark.parametrize(
    ("file", "fields", "label", "count"),
    [
        ("tatoeba-anki-cmn/cmn.txt", {"src": 1, "tgt": 2}, None, 29_155),
        ("kornlu/xnli.dev.ko.tsv", SENTENCES, "gold_label", 2490),
        ("kornlu/sts-dev.tsv", SENTENCES, "score", 1500),
        ("kornlu/sts-test.tsv", SENTENCES, "score", 1379),
        ("nusax-csv/valid.csv", {"src": "indonesian", "tgt": "english"}, None, 100),
        ("gsm8k/train.jsonl", None, None, 7473),
        ("gsm8k/test.jsonl", None, None, 1319),
        ("tico19-tmx/all.en-fr.tmx.zip", None, None, 3071),
        ("allennlp-fixtures/generation/seq2seq_copy.csv", {"src": 1, "tgt": 2}, None, 3),
        ("allennlp-fixtures/generation/seq2seq_copy.tsv", {"src": 1, "tgt": 2}, None, 3),
    ],
)
def test_every_row_is_read(real_data, file, fields, label, count):
    actual = read_corpus_rows(Corpus.records(real_data / file, fields, label=label))
    assert len(actual) == count
    assert all(row[0] and row[1] for row in actual)


def test_text_is_read_verbatim(real_data):
    assert read_corpus_rows(Corpus.records(real_data / "tatoeba-anki-cmn/cmn.txt", {"src": 1}))[
        0
    ] == ("Hi.",)
    tmx = real_data / "tico19-tmx/all.en-fr.tmx.zip"
    units = ElementTree.fromstring(zipfile.ZipFile(tmx).read("all.en-fr.tmx")).iter("tu")
    assert read_corpus_rows(Corpus.records(tmx)) == [
        tuple(seg.text for seg in u.iter("seg")) for u in units
    ]
    for file in (real_data / "ntrex").glob("news*"):
        pairs = read_corpus_rows(
            Corpus.parallel(file, real_data / "ntrex/newstest2019-src.eng.txt")
        )
        assert len(pairs) == 1997
        assert not any("\r" in side for pair in pairs for side in pair)


def test_command_writes_labelled_tsv(real_data, tmp_path):
    flags = [
        "--field",
        "src=sentence1",
        "--field",
        "tgt=sentence2",
        "--label",
        "gold_label",
        "--tokenizer",
    ]
    file = real_data / "kornlu/xnli.dev.ko.tsv"
    run_cli("write", tmp_path, "--input", file, *flags, "google-bert/bert-base-multilingual-cased")
    dataset = ShardDataset(tmp_path)
    assert Counter(dataset.labels[sample["label"]] for sample in dataset) == Counter(
        line.split("\t")[2] for line in file.read_text().split("\n")[1:] if line
    )
    assert len(next(iter(ShardDataset(tmp_path, batch_size=4)))["input_ids"]) == 4


@pytest.mark.parametrize(("split", "count"), [("valid", 2812), ("test", 2870)])
def test_text_pieces_and_binaries_give_the_same_ids(real_data, tmp_path, split, count):
    data_directory = real_data / "akkademia-fairseq"
    sides = {"src": ("tr", "transliteration"), "tgt": ("en", "translation")}
    binary_files = [f"data-bin-transliteration/{split}.tr-en.{code}.bin" for code in ("tr", "en")]
    dictionary_flags = []
    tokenizer_flags = []
    for field, (code, model) in sides.items():
        dictionary_flags += ["--dictionary", f"{field}=data-bin-transliteration/dict.{code}.txt"]
        tokenizer_flags += ["--tokenizer", f"{field}=tokenization/{model}_bpe.model"]
    runs = {
        "bin": binary_files,
        "pieces": [f"tokenization/{split}.tr", f"tokenization/{split}.en", *dictionary_flags],
        "text": [f"{split}.tr", f"{split}.en", *dictionary_flags, *tokenizer_flags],
    }
    for name, (src, tgt, *flags) in runs.items():
        run_cli(
            "write",
            tmp_path / name,
            "--src",
            src,
            "--tgt",
            tgt,
            "--keep-empty",
            *flags,
            cwd=data_directory,
        )
        samples = read_samples(tmp_path / name)
        assert len(samples) == count
        for field, file in zip(sides, binary_files, strict=True):
            assert [i for s in samples for i in s[field]] == np.fromfile(
                data_directory / file, "<u2"
            ).tolist()
        info = json.loads(run_cli("info", tmp_path / name, "--json").stdout)
        assert (info["fields"]["src"]["pad_id"], info["fields"]["tgt"]["eos_id"]) == (1, 2)
    first = (data_directory / f"{split}.en").read_text().split("\n")[0]
    assert ShardDataset(tmp_path / "text").decode(samples[0]["tgt"]) == first.strip()


def test_fairseq_training_set_is_complete_and_truncation_raises(real_data, tmp_path):
    stem = real_data / "akkademia-fairseq/data-bin-transliteration/train.tr-en"
    assert len(read_corpus_rows(Corpus.parallel(f"{stem}.tr.*", f"{stem}.en"))) == 50_478
    shutil.copy(f"{stem}.en.idx", tmp_path / "a.idx")
    (tmp_path / "a.bin").write_bytes(bytes(1000))
    with pytest.raises(InputError, match="does not match"):
        read_corpus_rows(Corpus.parallel(tmp_path / "a.bin"))


def test_bpe_codes_give_subword_nmts_output(real_data, tmp_path):
    data_directory = real_data / "subword-nmt"
    expected = [
        line.split() for line in (data_directory / "corpus.bpe.ref.en").read_text().split("\n")[:-1]
    ]
    vocabulary = Vocabulary()
    pieces = vocabulary.extend(piece for line in expected for piece in line)
    tokenizer = Tokenization(data_directory / "bpe.ref", dictionary=vocabulary)
    write_corpus(tmp_path / "a", Corpus.parallel(data_directory / "corpus.en"), tokenizer=tokenizer)
    actual = [list(map(pieces.token, s["src"][:-1])) for s in read_samples(tmp_path / "a")]
    assert (len(actual), actual) == (1015, expected)

    write_corpus(
        tmp_path / "b",
        Corpus.parallel(data_directory / "corpus.en"),
        tokenizer=data_directory / "bpe.ref",
    )
    samples = read_samples(tmp_path / "b")
    lines = (data_directory / "corpus.en").read_text().split("\n")
    assert [len(s["src"]) - 1 for s in samples] == list(map(len, expected))
    dataset = ShardDataset(tmp_path / "b")
    for sample, line in zip(samples, lines, strict=False):
        assert not line.isascii() or dataset.decode(sample["src"]) == line.strip()


def test_allennlp_vocabulary_directories_are_loaded(real_data, tmp_path):
    data_directory = real_data / "allennlp-fixtures"
    generation = Vocabulary.load(data_directory / "generation/simple/serialization/vocabulary")
    assert [generation["pos"].id(t) for t in ("@@PADDING@@", "unseen", "NONE")] == [0, 1, 2]
    corpus = Corpus.records(data_directory / "generation/seq2seq_copy.tsv", {"src": 1, "tgt": 2})
    first = read_samples(write_corpus(tmp_path / "a", corpus, tokenizer=generation))[0]
    assert first == {"src": [4, 5, 6, 7, 3], "tgt": [4, 5, 6, 7, 3]}

    vocabulary_directory = data_directory / "pair_classification/snli_vocab"
    file = data_directory / "pair_classification/snli.jsonl"
    assert list(Vocabulary.load(vocabulary_directory)["labels"]) == [
        "neutral",
        "contradiction",
        "entailment",
    ]
    flags = [
        "--field",
        "src=sentence1",
        "--field",
        "tgt=sentence2",
        "--label",
        "gold_label",
        "--lowercase",
    ]
    run_cli(
        "write",
        tmp_path / "b",
        "--input",
        file,
        *flags,
        "--tokenizer",
        vocabulary_directory,
        "--labels",
        vocabulary_directory,
    )
    assert ShardDataset(tmp_path / "b").decode([1, 3, 1]) == "@@UNKNOWN@@ person @@UNKNOWN@@"
    samples = read_samples(tmp_path / "b")
    assert ([s["label"] for s in samples], samples[0]["src"][:2]) == ([0, 1, 2], [2, 3])
