import re
import runpy
from itertools import product

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from examples import classify_pairs, clean_by_language, multilingual, tune_instructions
from shardstream import Corpus
from tests.processes import ROOT, run_script
from tests.support import write_corpus

pytestmark = pytest.mark.usefixtures("single_torch_thread")


def test_the_demo_learns():
    output = run_script("examples/demo.py", "--epochs", "1").stdout
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0] / 4


def parse_metric(capsys, name):
    return list(map(float, re.findall(rf"{name} (\S+)", capsys.readouterr().out)))


def test_the_pair_classifier_learns(tmp_path, capsys):
    bert = "sentence-transformers/all-MiniLM-L6-v2"
    records = [{"a": f"It is {n}.", "b": b, "y": b} for n in range(40) for b in ("yes", "no")]
    path = write_corpus(
        tmp_path, Corpus.records(records, {"src": "a", "tgt": "b"}, label="y"), tokenizer=bert
    )
    torch.manual_seed(0)
    classify_pairs.main(path, path, bert)
    assert parse_metric(capsys, "accuracy")[-1] > 0.9


def test_instruction_tuning_learns(tmp_path, capsys):
    gpt2, config = "openai-community/gpt2", GPT2Config(n_embd=64, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    pairs = [{"src": f"Say {n}", "tgt": "No, thank you."} for n in range(400)]
    tune_instructions.main(
        write_corpus(tmp_path / "a", pairs, tokenizer=gpt2, separator="\n"), tmp_path / "model"
    )
    losses = parse_metric(capsys, "loss")
    assert losses[-1] < losses[0]


def test_the_audio_classifier_learns(capsys):
    runpy.run_path(ROOT / "examples/audio_features.py", run_name="__main__")
    assert parse_metric(capsys, "loss")[-1] < 0.2


def test_pairs_in_the_wrong_language_are_dropped(tmp_path, capsys):
    german, english = (
        "Der Hund schläft heute im Garten.",
        "The dog is sleeping in the garden today.",
    )
    (tmp_path / "a.de").write_text(f"{german}\nLe chien dort dans le jardin aujourd'hui.\n")
    (tmp_path / "a.en").write_text(f"{english}\n{english}\n")
    clean_by_language.main(tmp_path / "a.de", tmp_path / "a.en", tmp_path / "out")
    assert re.match(r"kept 1, .*'rejected': 1", capsys.readouterr().out)


def test_the_multilingual_model_learns_and_scores_six_directions(tmp_path, capsys):
    words = {"en": "one two three", "de": "eins zwei drei", "fr": "un deux trois"}
    for name, vocabulary in words.items():
        lines = (" ".join(line) + "\n" for line in product(vocabulary.split(), repeat=5))
        (tmp_path / name).write_text("".join(lines))
    torch.manual_seed(0)
    multilingual.main({name: tmp_path / name for name in words}, tmp_path, 4, 290, 32, 9)
    output = capsys.readouterr().out
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0]
    assert len(re.findall(r"\w\w-\w\w  chrF", output)) == 6
