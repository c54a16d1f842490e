"""`Vocabulary`, learned vocabularies, SentencePiece models and BPE codes."""

import json
import random

import pyarrow as pa
import pytest
import sentencepiece

from shardstream import (
    Corpus,
    InputError,
    OptionError,
    ShardDataset,
    Tokenization,
    VersionError,
    Vocabulary,
    learn_subwords,
    learn_words,
)
from shardstream.text.sentencepiece import SentencePieceTokenizer
from tests.processes import run_cli
from tests.support import read_file_bytes, read_samples, write_samples
from tests.text.test_json_tokenizer import make_unusual_texts, record_cache_updates

RECORDS = [{"de": "Der Hund der Katze", "en": "the dog"}, {"de": "der </s> Hund", "en": "the cat"}]
SPECIAL_TOKENS = ["<pad>", "<unk>", "</s>"]


def test_unseen_token_is_unknown_if_padded_and_raises_for_labels(tmp_path):
    vocabulary = Vocabulary()
    words = vocabulary.extend(["a", "x\ny\u2028", "a"])
    labels = vocabulary.extend(["no"], "labels")
    assert [words.id(token) for token in ("<pad>", "unseen", "a")] == [0, 1, 3]
    assert (labels.id("no"), labels.token(0), words.token(4)) == (0, "no", "x\ny\u2028")
    with pytest.raises(InputError, match="'yes' is not in the namespace 'labels'"):
        labels.id("yes")
    vocabulary.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert list(loaded.extend(["b", "a"])) == [*words, "b"]
    assert (list(loaded["labels"]), loaded["labels"].is_padded) == (["no"], False)
    file = tmp_path / "vocabulary.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 2}))
    with pytest.raises(VersionError):
        Vocabulary.load(file)


def test_fairseq_dictionary_keeps_ids_of_unusual_tokens(tmp_path):
    file = tmp_path / "dict.txt"
    file.write_bytes("\ufeffa 5\r\n\u2028 4\r\n\x85\r 3\nb@@ 2\n\n".encode())
    assert list(Vocabulary.load(file)["tokens"])[3:] == ["<unk>", "a", "\u2028", "\x85\r", "b@@"]
    write_samples(tmp_path / "out", [{"src": " b@@  a </s> c"}], tokenizer=file)
    assert read_samples(tmp_path / "out") == [{"src": [7, 4, 3, 3, 2]}]
    assert ShardDataset(tmp_path / "out").decode([7, 4, 3, 2, 1, -100]) == "ba <unk>"
    file.write_text("a 5\na 4\n")
    with pytest.raises(InputError, match="line 2"):
        Vocabulary.load(file)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"min_count": 2}, {"tokens": ["Hund", "der", "the"]}),
        ({"size": 6, "lowercase": True, "reserved": ["<x>"]}, {"tokens": ["<x>", "der", "hund"]}),
        ({"separate": True, "size": 5}, {"src": ["Hund", "der"], "tgt": ["the", "cat"]}),
        ({"split": "character", "size": 5}, {"tokens": [" ", "e"]}),
        ({"split": lambda text: text.split()[:1]}, {"tokens": ["the", "Der", "der"]}),
    ],
)
def test_learn_words_applies_options(options, expected):
    vocabulary = learn_words(Corpus.records(RECORDS), **options)
    actual = {name: list(namespace) for name, namespace in vocabulary.items()}
    assert actual == {name: SPECIAL_TOKENS + words for name, words in expected.items()}


def test_saved_vocabulary_keeps_split_and_lowercase_options(tmp_path):
    corpus = Corpus.records([{"src": "Né b", "tgt": "x"}])
    learn_words(corpus, split="character", lowercase=True).save(tmp_path)
    write_samples(tmp_path / "out", [{"src": "NÉ bq"}], tokenizer=tmp_path)
    token_ids = read_samples(tmp_path / "out")[0]["src"]
    assert ShardDataset(tmp_path / "out").decode(token_ids) == "né b<unk>"


def test_vocabulary_with_split_function_requires_it_when_used(tmp_path):
    (tmp_path / "mine.py").write_text("def words(text):\n    return text.split('-')\n")
    (tmp_path / "a.txt").write_text("a b-c\n")
    split = ["--split", "mine:words"]
    corpus = ["--src", "a.txt"]
    run_cli("vocab", "v", *corpus, "--kind", "words", *split, cwd=tmp_path)
    command = ["write", "out", *corpus, "--tokenizer", "v"]
    assert "--split MODULE:FUNCTION" in run_cli(*command, cwd=tmp_path, check=False).stderr
    run_cli(*command, *split, cwd=tmp_path)
    assert read_samples(tmp_path / "out") == [{"src": [3, 4, 2]}]


@pytest.fixture(scope="module")
def sorted_corpus(tmp_path_factory):
    """A corpus whose second half has letters that the first lacks."""
    rng = random.Random(0)
    directory = tmp_path_factory.mktemp("sorted")
    for name, alphabets in {"de": ("abcd", "efgh"), "en": ("mnop", "qrst")}.items():
        words = [
            ["".join(rng.choices(alphabet, k=rng.randint(1, 6))) for _ in range(99)]
            for alphabet in alphabets
        ]
        lines = [" ".join(rng.choices(half, k=6)) for half in words for _ in range(1000)]
        (directory / name).write_text("\n".join(lines))
    return directory


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("separate", [False, True])
def test_learned_subwords_encode_other_data(sorted_corpus, tmp_path, kind, separate):
    corpus = ["--src", sorted_corpus / "de", "--tgt", sorted_corpus / "en"]
    flags = ["--kind", kind, "--size", "60", "--sample", "300", "--reserve", "<2en>", "--json"]
    model_files = {"src": "tokenizer.model", "tgt": "tokenizer.model"}
    if separate:
        flags.append("--separate")
        model_files = {"src": "src.model", "tgt": "tgt.model"}
    sizes = json.loads(run_cli("vocab", tmp_path / "v", *corpus, *flags).stdout)
    assert sizes == dict.fromkeys(model_files.values(), 60)
    assert "--overwrite" in run_cli("vocab", tmp_path / "v", *corpus, check=False).stderr
    pair = {"src": "<2en> abc hg", "tgt": "pot sm"}
    [sample] = read_samples(write_samples(tmp_path / "out", [pair], tokenizer=tmp_path / "v"))
    for field, file in model_files.items():
        model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "v" / file))
        assert sample[field] == [*model.encode(pair[field]), 2]
        assert ShardDataset(tmp_path / "out").decode(sample[field], field) == pair[field]
    assert 4 in sample["src"]


def test_learning_is_deterministic_and_rejects_too_small_size(sorted_corpus, tmp_path):
    corpus = Corpus.parallel(sorted_corpus / "de", sorted_corpus / "en")
    for name in "ab":
        learn_subwords(corpus, tmp_path / name, sample=100)
    assert read_file_bytes(tmp_path / "a") == read_file_bytes(tmp_path / "b")
    with pytest.raises(OptionError, match="Raise size"):
        learn_subwords(corpus, tmp_path / "c", size=8)


def test_sentencepiece_matches_added_and_control_tokens_when_enabled(sorted_corpus, tmp_path):
    learn_subwords(Corpus.parallel(sorted_corpus / "de"), tmp_path, size=40)
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))

    def encode_text(text, **options):
        tokenizer = Tokenization(tmp_path / "tokenizer.model", **options)
        write_samples(
            tmp_path / "out", [{"src": "a"}, {"src": text}], tokenizer=tokenizer, mode="overwrite"
        )
        return read_samples(tmp_path / "out")[1]["src"][:-1]

    assert 2 not in encode_text("a </s> b")
    assert encode_text("a </s> b", control_tokens=True) == [
        *model.encode("a"),
        2,
        *model.encode("b"),
    ]
    added_ids = encode_text("<x> a (new)", added_tokens=["(new)"], added_special_tokens=["<x>"])
    assert added_ids == [41, *model.encode("a"), 40]
    assert ShardDataset(tmp_path / "out").decode(added_ids) == "a (new)"


@pytest.mark.parametrize(
    ("codes", "pieces"),
    [
        ("#version: 0.2\nl o\nlo w</w>\nl l\n", "low lo@@ w@@ l@@ lo@@ x"),
        ("l o\nlo w\nx </w>", "low low@@ l@@ lo@@ x"),
    ],
)
def test_both_versions_of_bpe_codes_split_words(tmp_path, codes, pieces):
    (tmp_path / "codes").write_text(codes)
    vocabulary = Vocabulary()
    namespace = vocabulary.extend(pieces.split())
    write_samples(
        tmp_path / "out",
        [{"src": "low  lowllox"}],
        tokenizer=Tokenization(tmp_path / "codes", dictionary=vocabulary),
    )
    assert read_samples(tmp_path / "out")[0]["src"] == [*map(namespace.id, pieces.split()), 2]


@pytest.mark.parametrize("normalize", [False, True])
def test_sentencepiece_ids_match_library_with_word_cache(tmp_path, normalize, monkeypatch):
    texts = make_unusual_texts(3000)
    cache_updates = record_cache_updates(monkeypatch)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=tmp_path / "m",
        model_type="bpe",
        vocab_size=500,
        normalization_rule_name="nmt_nfkc" if normalize else "identity",
        remove_extra_whitespaces=normalize,
        minloglevel=2,
    )
    model = (tmp_path / "m.model").read_bytes()
    column = SentencePieceTokenizer(model, "m").encode(pa.array(texts * 5)).slice(0, len(texts))
    actual = pa.LargeListArray.from_arrays(column.bounds, column.values).to_pylist()
    assert actual == sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
    assert cache_updates
