"""Duplicates, copies, and preferences whose responses are equal."""

import json

import numpy as np
import pytest
import transformers

from shardstream import (
    Causal,
    Corpus,
    Filters,
    InputError,
    OptionError,
    ShardDataset,
    Stream,
    Writer,
)
from tests.support import read_samples, write_corpus, write_samples

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def make_chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def write_and_count(path, samples, **options):
    """Return the dataset's sample count, and its counts of dropped samples by reason."""
    with Writer(path, **options) as writer:
        writer.write_all(samples)
    return writer.manifest.samples, writer.manifest.filtered


def test_chat_duplicates_ignore_key_order_and_include_stored_samples(tmp_path, tokenizer):
    chat = make_chat("Name a colour.", "Red.")
    reordered = [dict(reversed(message.items())) for message in chat]
    options = {"tokenizer": tokenizer, "chat": True, "filters": Filters(duplicates=True)}
    samples = [{"messages": chat}, {"messages": reordered}]
    assert write_and_count(tmp_path, samples, **options) == (1, {"duplicate": 1})

    samples.append({"messages": make_chat("Name a colour.", "Blue.")})
    options |= {"mode": "append", "filters": Filters(duplicates=["messages"])}
    assert write_and_count(tmp_path, samples, **options) == (2, {"duplicate": 3})


@pytest.mark.parametrize("duplicates", [True, ["src"], ["score", "name"]])
def test_append_drops_what_one_write_of_all_samples_would(tmp_path, duplicates):
    rng = np.random.default_rng(0)
    samples = [
        {
            "src": rng.choice([3, 70_000], rng.integers(1, 4)).tolist(),
            "count": int(rng.choice([-1, 1])),
            "score": float(rng.choice([0.1, 0.5])),
            "name": str(rng.choice(list("abcdefgh"))),
        }
        for _ in range(200)
    ]
    names = list(samples[0]) if duplicates is True else duplicates
    expected = {}
    for sample in samples:
        if len(sample["src"]) <= 2:
            expected.setdefault(json.dumps([sample[name] for name in names]), sample)

    options = {"filters": Filters(duplicates=duplicates, max_length=2), "block_samples": 3}
    write_samples(tmp_path, samples[:7], **options)
    reordered = [dict(reversed(sample.items())) for sample in samples[7:]]
    write_samples(tmp_path, reordered, mode="append", **options)
    assert read_samples(tmp_path) == list(expected.values())


def test_appending_the_same_text_again_leaves_the_dataset_unchanged(tmp_path, tokenizer):
    (tmp_path / "pairs.tsv").write_text("de\ten\nEins\tOne\nZwei\tTwo\n")
    options = {"tokenizer": tokenizer, "filters": Filters(duplicates=True), "mode": "append"}
    write_corpus(tmp_path / "out", Corpus.records(tmp_path / "pairs.tsv"), **options)
    expected = read_samples(tmp_path / "out")
    counts = write_and_count(tmp_path / "out", Corpus.records(tmp_path / "pairs.tsv"), **options)
    assert counts == (2, {"duplicate": 2})
    assert read_samples(tmp_path / "out") == expected


@pytest.mark.parametrize("chat", [False, True])
def test_preference_with_equal_responses_is_dropped_and_counted(tmp_path, tokenizer, chat):
    responses = [(" Red", " Blue"), (" Red", " Red"), (" Red", "  red")]
    samples = [{"prompt": "Colour?", "chosen": a, "rejected": b} for a, b in responses]
    options = {"tokenizer": tokenizer, "chat": chat, "mode": "overwrite"}
    assert write_and_count(tmp_path, samples, **options) == (
        2,
        {"with chosen equal to rejected": 1},
    )
    counts = write_and_count(tmp_path, samples, filters=Filters(copies=True), **options)
    assert counts == (1, {"copy": 2})
    assert write_and_count(tmp_path, samples, filters=Filters(empty=False), **options) == (3, {})


def test_copies_are_chats_in_which_every_answer_repeats_its_question(tmp_path, tokenizer):
    chats = [
        make_chat("Guten Tag", "guten  tag"),
        make_chat("Guten Tag", "Good day"),
        make_chat("Hi", "Hi", "Name a colour.", "Red.", "Bye", "Bye"),
    ]
    samples = [{"messages": chat} for chat in chats]
    options = {"tokenizer": tokenizer, "chat": True, "filters": Filters(copies=True)}
    assert write_and_count(tmp_path, samples, **options) == (2, {"copy": 1})


def test_prompt_without_a_tokenizer_is_never_overwritten(tmp_path, tokenizer):
    tokenizers = {"chosen": tokenizer, "rejected": tokenizer}
    responses = {"chosen": "It is red", "rejected": "It is blue"}
    with pytest.raises(InputError, match="prompt has none"):
        write_samples(tmp_path, [{"prompt": "Colour?", **responses}], tokenizer=tokenizers)
    write_samples(tmp_path, [{"prompt": [7, 8], **responses}], tokenizer=tokenizers)
    [sample] = read_samples(tmp_path)
    assert sample["prompt"] == [7, 8]
    assert sample["chosen"][:-1] == tokenizer.encode("It is red")


def test_causal_layout_refuses_prompts_that_run_into_their_responses(tmp_path, tokenizer):
    def read_text(path, layout):
        [batch] = ShardDataset(path, layout=layout, batch_size=1)
        return tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True)

    records = [{"question": "Capital of Peru?", "answer": "Lima"}]
    apart = write_corpus(tmp_path / "apart", Corpus.records(records), tokenizer=tokenizer)
    with pytest.raises(OptionError, match=r"run into the response.*separator='\\n'"):
        read_text(apart, "causal")
    assert read_text(apart, Causal(separator=tokenizer.encode("\n"))) == "Capital of Peru?\nLima"

    stream = Stream.from_corpus(Corpus.records(records), tokenizer=tokenizer)
    with pytest.raises(OptionError, match="run into the response"):
        list(stream.bucket(layout="causal", batch_size=1))

    spaced = write_samples(tmp_path / "spaced", [{"src": "Say", "tgt": " it"}], tokenizer=tokenizer)
    assert read_text(spaced, "causal") == "Say it"


def test_saved_dropout_is_ignored_in_chats(tmp_path, tokenizer):
    chat = make_chat("Something unpredictable?", "Absolutely nothing whatsoever.")
    random_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    random_tokenizer.backend_tokenizer.model.dropout = 0.9
    write_samples(tmp_path, [{"messages": chat}], tokenizer=random_tokenizer, chat=True)
    assert (
        read_samples(tmp_path)[0]["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
    )
    assert random_tokenizer.backend_tokenizer.model.dropout == pytest.approx(0.9)
