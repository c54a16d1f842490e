"""The real classes of transformers, on small vocabularies."""

import json

import pytest
import sentencepiece
import transformers

from shardstream import Corpus, OptionError, ShardDataset, Tokenization, Writer, learn_subwords
from tests.processes import run_cli
from tests.support import read_samples, write_samples

PAIRS = [("das Haus ist  alt", "the house is old"), ("ein Baum ☃", " a tree")]
SAMPLES = [{"src": src, "tgt": tgt} for src, tgt in PAIRS]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
LETTERS = sorted(set("".join(map("".join, PAIRS)).replace(" ", "▁")) - {"☃"})


def make_nllb(directory):
    ids = {piece: i for i, piece in enumerate([*SPECIAL, *LETTERS, "▁a"])}
    return transformers.NllbTokenizer(ids, [("▁", "a")]), "deu_Latn", "eng_Latn"


def make_mbart(directory, tokenizer_class=transformers.MBartTokenizer):
    return tokenizer_class([(piece, -1.0) for piece in SPECIAL + LETTERS]), "de_DE", "en_XX"


def make_mbart50(directory):
    return make_mbart(directory, transformers.MBart50Tokenizer)


def learn_piece_models(directory, extra=()):
    learn_subwords(Corpus.records(SAMPLES * 9), directory, size=30, separate=True)
    files = [str(directory / f"{side}.model") for side in ("src", "tgt")]
    models = [sentencepiece.SentencePieceProcessor(model_file=file) for file in files]
    pieces = {model.id_to_piece(i) for model in models for i in range(len(model))} - {"☃"}
    (directory / "ids.json").write_text(
        json.dumps({p: i for i, p in enumerate([*sorted(pieces), *extra])})
    )
    return *files, str(directory / "ids.json")


def make_marian(directory, extra=()):
    return (
        transformers.MarianTokenizer(
            *learn_piece_models(directory, extra), source_lang="de", target_lang="en"
        ),
        None,
        None,
    )


def make_m2m100(directory):
    model, _, ids = learn_piece_models(directory)
    return transformers.M2M100Tokenizer(ids, model), "de", "en"


@pytest.mark.parametrize(
    "make_tokenizer", [make_nllb, make_mbart, make_mbart50, make_marian, make_m2m100]
)
def test_ids_equal_those_of_transformers(tmp_path, make_tokenizer):
    tokenizer, src_lang, tgt_lang = make_tokenizer(tmp_path)
    tokenizer.save_pretrained(directory := tmp_path / "model")
    languages = {"src_lang": src_lang, "tgt_lang": tgt_lang} if src_lang else {}
    reference = transformers.AutoTokenizer.from_pretrained(directory, **languages)
    expected = [reference(src, text_target=tgt) for src, tgt in PAIRS]
    for name, source in {"directory": directory, "object": tokenizer}.items():
        output_directory = write_samples(
            tmp_path / name, SAMPLES, tokenizer=Tokenization(source, **languages)
        )
        assert read_samples(output_directory) == [
            {"src": e["input_ids"], "tgt": e["labels"]} for e in expected
        ]
    if make_tokenizer is not make_m2m100:  # its one small model cannot spell the targets
        assert ShardDataset(output_directory).decode(expected[0]["labels"]) == PAIRS[0][1]
    literal = write_samples(
        tmp_path / "literal", [{"src": "a </s> a"}], tokenizer=Tokenization(directory, **languages)
    )
    assert read_samples(literal)[0]["src"].count(reference.eos_token_id) == 1


@pytest.mark.parametrize("make_tokenizer", [make_nllb, make_mbart, make_m2m100])
def test_a_missing_or_wrong_language_is_rejected(tmp_path, make_tokenizer):
    tokenizer, src_lang, _ = make_tokenizer(tmp_path)
    tokenizer.save_pretrained(tmp_path / "model")
    for keyword, languages in (
        ("src_lang", {}),
        ("tgt_lang", {"src_lang": src_lang, "tgt_lang": "xx"}),
    ):
        with pytest.raises(OptionError, match=f"needs {keyword}.*{src_lang}"):
            Writer(tmp_path / "out", tokenizer=Tokenization(tmp_path / "model", **languages))


def test_a_marian_model_with_several_targets_gets_its_tag(tmp_path):
    tokenizer, _, _ = make_marian(tmp_path, [">>en<<", ">>fr<<"])
    tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(OptionError, match=r"tgt_lang.*en, fr"):
        Writer(tmp_path / "out", tokenizer=tmp_path / "model")
    (file := tmp_path / "a.txt").write_text("das Haus\n")
    run_cli(
        "write",
        tmp_path / "out",
        "--src",
        file,
        "--tokenizer",
        tmp_path / "model",
        "--tgt-lang",
        "fr",
    )
    # Published models drop the space after a tag, and this vocabulary keeps every space.
    assert read_samples(tmp_path / "out") == [{"src": tokenizer(">>fr<<das Haus")["input_ids"]}]


def test_languages_raise_for_a_tokenizer_without_language_tokens(tmp_path):
    with pytest.raises(OptionError, match="no language tokens"):
        Writer(tmp_path, tokenizer=Tokenization("google-t5/t5-small", src_lang="de"))
