"""A dataset with kept conversations is written again exactly as its input would be."""

import pytest

from shardstream import Chat, Corpus, OptionError, Tokenization, Writer
from tests.processes import run_command
from tests.support import read_samples, write_corpus
from tests.write.test_chat_rendering import (
    TOOLS,
    get_template,
    load_tokenizer,
    make_answer,
    make_call_messages,
    make_question,
    write_records,
)

TURNS = [make_question(), make_answer("No.", weight=1), make_question("So?"), make_answer()]
PARTS = [{"text": "Five. ", "train": False}, {"text": "Four."}]
RECORDS = {
    "chats": [
        {"messages": make_call_messages(), "tools": TOOLS},
        {"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [make_question(), make_answer("No.", weight=0), *TURNS[2:]]},
        {"messages": [make_question(), make_answer(PARTS)]},
    ],
    "kto": [{"messages": TURNS, "label": label} for label in (True, False)],
    "preferences": [{"prompt": TURNS[:1], "chosen": TURNS[3:], "rejected": [make_answer("No.")]}],
    "prompts": [{"prompt": make_call_messages()[:-1], "tools": TOOLS, "answer": "So."}],
}


def write_chats(directory, source, template, tokenizer=None, keep_text=(), **options):
    chat = Chat(get_template(template), **options)
    tokenizer = tokenizer or load_tokenizer()
    corpus = Corpus.records(source)
    return write_corpus(directory, corpus, tokenizer=tokenizer, chat=chat, keep_text=keep_text)


@pytest.mark.parametrize(
    ("style", "split_turns"), [*((style, False) for style in RECORDS), ("chats", True)]
)
def test_rewrite_equals_a_fresh_write(tmp_path, style, split_turns):
    file = write_records(tmp_path / "data.jsonl", RECORDS[style])
    options = {"split_turns": split_turns}
    first = write_chats(tmp_path / "first", file, "qwen3", keep_text="messages", **options)
    options["tokenizer"] = Tokenization(load_tokenizer(), added_tokens=["Why"])
    second = write_chats(tmp_path / "second", first, "qwen3_training", **options)
    fresh = write_chats(tmp_path / "fresh", file, "qwen3_training", keep_text="messages", **options)
    assert read_samples(second) == read_samples(fresh) != read_samples(first)


def test_command_rewrites_only_a_dataset_that_kept_its_messages(tmp_path):
    file = write_records(tmp_path / "data.jsonl", RECORDS["kto"])
    load_tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags = "--tokenizer", tmp_path / "tokenizer"
    first = write_chats(tmp_path / "first", file, "qwen3", keep_text="messages")
    run_command("write", tmp_path / "second", "--input", first, *flags)
    run_command("write", tmp_path / "fresh", "--input", file, "--keep-text", "messages", *flags)
    assert read_samples(tmp_path / "second") == read_samples(tmp_path / "fresh")
    run_command("write", tmp_path / "copy", "--input", first)
    assert read_samples(tmp_path / "copy") == read_samples(first)
    ids_only = write_chats(tmp_path / "ids", file, "qwen3")
    with pytest.raises(OptionError, match=r"keep_text=\['messages'\]"):
        write_chats(tmp_path / "refused", ids_only, "qwen3")


def test_rewrite_inherits_the_settings_that_are_not_overridden(tmp_path):
    turns = [make_question(), make_answer("No."), *TURNS[2:]]
    file = write_records(tmp_path / "data.jsonl", [{"messages": turns}])
    stored = {"learn": "last", "options": {"enable_thinking": False}}
    first = write_chats(tmp_path / "first", file, "smollm3", keep_text="messages", **stored)
    copied = write_corpus(tmp_path / "copied", Corpus.records(first))
    second = write_chats(tmp_path / "second", copied, "smollm3")
    assert read_samples(second) == read_samples(first)

    overrides = {"learn": "assistant", "options": {"enable_thinking": True}}
    third = write_chats(tmp_path / "third", first, "smollm3", **overrides)
    fresh = write_chats(tmp_path / "fresh", file, "smollm3", keep_text="messages", **overrides)
    assert read_samples(third) == read_samples(fresh) != read_samples(first)

    with pytest.raises(OptionError, match=r"different values of learn"):
        write_chats(tmp_path / "both", [first, third], "smollm3")
    with pytest.raises(OptionError, match=r"enable_thinking=False, which the chat template"):
        write_chats(tmp_path / "other", first, "smollm2")
    other = write_chats(tmp_path / "other", first, "smollm2", options={"enable_thinking": None})
    expected = write_chats(tmp_path / "plain", file, "smollm2", keep_text="messages", learn="last")
    assert read_samples(other) == read_samples(expected)

    writer = Writer(
        tmp_path / "two", tokenizer=load_tokenizer(), chat=Chat(get_template("smollm3"))
    )
    writer.write_all(Corpus.records(first))
    with pytest.raises(OptionError, match="than the samples before it"), writer:
        writer.write_all(Corpus.records(third))
