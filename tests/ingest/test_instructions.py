"""The usual files of instructions and preferences, through the command."""

import json
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from shardstream import Chat, InputError, OptionError, ShardDataset
from tests.layouts.test_chat_templates import TEMPLATE_DIRECTORY
from tests.processes import run_command
from tests.support import read_samples, write_samples

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
END_OF_TURN = "<|im_end|>\n"


@cache
def load_reference_tokenizer(name=SMOL):
    return AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory):
    """The tokenizer as a directory, which avoids a Hub request in each test."""
    directory = tmp_path_factory.mktemp("smol")
    load_reference_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def write_and_read(tmp_path, tokenizer_directory):
    def run(records, *flags, tokenizer=tokenizer_directory, suffix="jsonl"):
        file = tmp_path / f"data.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        else:
            file.write_text(records if suffix == "csv" else "\n".join(map(json.dumps, records)))
        options = ["--processes", 1, "--overwrite"]
        if tokenizer:
            options += ["--tokenizer", tokenizer]
        run_command("write", tmp_path / "out", "--input", file, *options, *flags)
        return read_samples(tmp_path / "out")

    return run


def make_turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    if system:
        return [{"role": "system", "content": system}, *messages]
    return messages


def make_sharegpt_turns(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def decode_learned(sample):
    ids = zip(sample["input_ids"], sample["loss_mask"], strict=True)
    return load_reference_tokenizer().decode([token for token, is_learned in ids if is_learned])


TWO_EXCHANGES = make_turns("q", "a", "r", "b")
CHATS = {
    "alpaca": (
        {"instruction": "q", "input": "x", "output": "a"},
        [],
        make_turns("q\n\nx", "a"),
        "a",
    ),
    "alpaca with context": (
        {"instruction": "r", "output": "b", "system": "s", "history": [["q", "a"]]},
        [],
        make_turns("q", "a", "r", "b", system="s"),
        "ab",
    ),
    "sharegpt": (
        {"conversations": make_sharegpt_turns(("human", "q"), ("gpt", "a")), "system": "s"},
        [],
        make_turns("q", "a", system="s"),
        "a",
    ),
    "completion": (
        {"prompt": TWO_EXCHANGES[:3], "completion": TWO_EXCHANGES[3:]},
        [],
        TWO_EXCHANGES,
        "b",
    ),
    "weights": (
        {"messages": [TWO_EXCHANGES[0], {**TWO_EXCHANGES[1], "weight": 0}, *TWO_EXCHANGES[2:]]},
        [],
        TWO_EXCHANGES,
        "b",
    ),
    "train flags": (
        {"messages": [*TWO_EXCHANGES[:3], {**TWO_EXCHANGES[3], "train": False}]},
        [],
        TWO_EXCHANGES,
        "a",
    ),
    "last": ({"messages": TWO_EXCHANGES}, ["--learn", "last"], TWO_EXCHANGES, "b"),
    "substitution": (
        {"Q": "{A}", "A": 7, "n": "x"},
        ["--system", '{"k": 1} {{n}}', "--user", "Solve:\\n{Q}", "--assistant", "{A}"],
        make_turns("Solve:\n{A}", "7", system='{"k": 1} {n}'),
        "7",
    ),
    "a system for pairs": (
        {"question": "q", "answer": "a"},
        ["--system", "s"],
        make_turns("q", "a", system="s"),
        "a",
    ),
}


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_records_become_the_templates_ids_with_the_right_mask(write_and_read, name, suffix):
    record, flags, messages, answers = CHATS[name]
    [sample] = write_and_read([record], *flags, suffix=suffix)
    assert (
        sample["input_ids"] == load_reference_tokenizer().apply_chat_template(messages)["input_ids"]
    )
    assert decode_learned(sample) == "".join(answer + END_OF_TURN for answer in answers)


def test_all_can_be_learned_and_kto_keeps_its_label(write_and_read, tmp_path):
    records = [{"messages": TWO_EXCHANGES, "label": good} for good in (True, False)]
    samples = write_and_read(records, "--learn", "all")
    assert [(set(s["loss_mask"]), s["label"]) for s in samples] == [({1}, 1), ({1}, 0)]
    write_and_read("q,a\nWhy?,So.\n", "--user", "{q}", "--assistant", "{a}", suffix="csv")
    assert "assistant\\n«So.<|im_end|>\\n»" in run_command("head", tmp_path / "out")
    assert json.loads(run_command("info", tmp_path / "out", "--json"))["learned_tokens"] == 4


def test_tools_and_calls_are_rendered_or_raise(write_and_read):
    tool = {"name": "sky", "parameters": {}}
    call = {"name": "sky", "arguments": {"at": None}}
    turns = ("human", "q"), ("function_call", json.dumps(call)), ("observation", "r"), ("gpt", "a")
    record = {"conversations": make_sharegpt_turns(*turns), "tools": json.dumps([tool])}
    template_file = TEMPLATE_DIRECTORY / "qwen3.jinja"
    [sample] = write_and_read(
        [record], "--chat-template", template_file, "--template-option", "enable_thinking=False"
    )
    messages = [*make_turns("q", ""), {"role": "tool", "content": "r"}, make_turns("", "a")[1]]
    messages[1]["tool_calls"] = [{"function": call}]
    options = {
        "tools": [{"type": "function", "function": tool}],
        "chat_template": template_file.read_text(),
    }
    assert (
        sample["input_ids"]
        == load_reference_tokenizer().apply_chat_template(messages, **options)["input_ids"]
    )
    assert (
        decode_learned(sample)
        == f"<tool_call>\n{json.dumps(call)}\n</tool_call>{END_OF_TURN}a{END_OF_TURN}"
    )
    with pytest.raises(InputError, match="leaves out the tool calls"):
        write_and_read([record])
    plain_record = {"messages": TWO_EXCHANGES, "tools": [tool]}
    with pytest.raises(InputError, match="no place for the tools"):
        write_and_read([plain_record])
    assert "sky" in load_reference_tokenizer().decode(
        write_and_read([plain_record], "--system", "{tools}")[0]["input_ids"]
    )


CHOSEN_CHAT = make_turns("q", "Yes, so.")
REJECTED_CHAT = make_turns("q", "Yes, no.")
PREFERENCES = {
    "explicit": (
        {"prompt": CHOSEN_CHAT[:1], "chosen": CHOSEN_CHAT[1:], "rejected": REJECTED_CHAT[1:]},
        [],
    ),
    "implicit": ({"chosen": CHOSEN_CHAT, "rejected": REJECTED_CHAT}, []),
    "both": (
        {"prompt": "q", "chosen": CHOSEN_CHAT, "rejected": REJECTED_CHAT, "messages": CHOSEN_CHAT},
        [],
    ),
    "named": (
        {"chosen": CHOSEN_CHAT, "rejected": REJECTED_CHAT},
        ["--chat", "chosen", "--chat", "rejected"],
    ),
    "sharegpt": (
        {"conversations": make_sharegpt_turns(("human", "q"))}
        | {
            k: {"from": "gpt", "value": v[1]["content"]}
            for k, v in (("chosen", CHOSEN_CHAT), ("rejected", REJECTED_CHAT))
        },
        [],
    ),
    "texts": (
        {"x": "q", "a": "Yes, so.", "b": "Yes, no."},
        ["--chat", "prompt=x", "--chat", "chosen=a", "--chat", "rejected=b"],
    ),
}


@pytest.mark.parametrize("name", PREFERENCES)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_preference_stores_its_prompt_once(write_and_read, name, suffix):
    [sample] = write_and_read([PREFERENCES[name][0]], *PREFERENCES[name][1], suffix=suffix)
    prompt = load_reference_tokenizer().apply_chat_template(
        CHOSEN_CHAT[:1], add_generation_prompt=True
    )["input_ids"]
    assert (list(sample), sample["prompt"]) == (["prompt", "chosen", "rejected"], prompt)
    for side, messages in (("chosen", CHOSEN_CHAT), ("rejected", REJECTED_CHAT)):
        assert (
            prompt + sample[side]
            == load_reference_tokenizer().apply_chat_template(messages)["input_ids"]
        )


@pytest.mark.parametrize("prompt", ["The sky is ", ""])
def test_plain_preferences_and_completions_have_the_ids_of_their_joined_text(
    write_and_read, tmp_path, prompt
):
    texts = {
        side: f"The sky is {word}".removeprefix(prompt)
        for side, word in (("chosen", "blue"), ("rejected", "green"))
    }
    write_and_read([{"prompt": prompt, **texts} if prompt else texts], tokenizer=GPT2)
    [batch] = ShardDataset(tmp_path / "out", layout="preference", batch_size=1)
    expected = load_reference_tokenizer(GPT2)(
        [f"The sky is {word}<|endoftext|>" for word in ("blue", "green")]
    )
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["completion_mask"].tolist() == [[0, 0, 0, 1, 1]] * 2
    write_and_read([{"prompt": "The sky is ", "completion": "blue"}], tokenizer=GPT2)
    [batch] = ShardDataset(tmp_path / "out", layout="causal", batch_size=1)
    assert batch["labels"].tolist() == [[-100] * 3 + expected["input_ids"][0][3:]]


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [-100, 6, 7, -100]},
        {"completion_mask": [0, 1, 1, 0]},
        {"loss_mask": [0.0, 1.0, 1.0, 0.0]},
        {"completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0]},
    ],
)
def test_tokenized_data_keeps_its_mask(write_and_read, masks):
    record = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], **masks}
    assert (
        write_and_read([record] * 2, tokenizer=None)
        == [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}] * 2
    )


def test_python_samples_take_the_same_forms(tmp_path):
    options = {"tokenizer": load_reference_tokenizer(), "chat": Chat(learn="last")}
    [sample] = read_samples(
        write_samples(tmp_path / "a", [{"messages": TWO_EXCHANGES, "system": "s"}], **options)
    )
    assert decode_learned(sample) == f"b{END_OF_TURN}"
    write_samples(tmp_path / "b", [{"input_ids": [5, 6], "loss_mask": [0.0, 1.0]}])
    assert read_samples(tmp_path / "b") == [{"input_ids": [5, 6], "loss_mask": [0, 1]}]
    write_samples(tmp_path / "c", [{"src": "a", "tgt": "b", "negative": "c"}], tokenizer=GPT2)
    assert read_samples(tmp_path / "c")[0]["negative"] == [66, 50256]


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        (
            {"a": TWO_EXCHANGES, "b": TWO_EXCHANGES},
            ["--chat", "a", "--chat", "b"],
            "for several columns",
        ),
        ({"q": "a"}, ["--assistant", "{q}"], "needs a message of the user"),
        ({"q": "a"}, ["--user", "{q}", "--assistant", "{answer}"], "no column 'answer'"),
        ({"messages": TWO_EXCHANGES}, ["--system", "{topic}"], "no column 'topic'"),
        (
            {"messages": TWO_EXCHANGES},
            ["--template-option", "thinking=1"],
            "has no option 'thinking'",
        ),
        (
            {"messages": [TWO_EXCHANGES[0], {**TWO_EXCHANGES[1], "weight": 0.5}]},
            [],
            "must be 0 or 1",
        ),
        (
            {"chosen": TWO_EXCHANGES, "rejected": make_turns("q", "x", "y", "z")},
            [],
            "diverge at message 2",
        ),
        ({"messages": TWO_EXCHANGES, "label": "spam"}, [], "pass --label label"),
    ],
)
def test_unusable_columns_and_options_raise(write_and_read, record, flags, message):
    with pytest.raises((InputError, OptionError), match=message):
        write_and_read([record], *flags)


@pytest.mark.parametrize("answer", ['{"from": "Paris"}', '{"role": "assistant", "content": "a"}'])
def test_an_answer_that_looks_like_messages_stays_text(write_and_read, answer):
    [alpaca] = write_and_read([{"instruction": '{"content": 1}', "output": answer}])
    [built] = write_and_read([{"q": "q", "a": answer}], "--user", "{q}", "--assistant", "{a}")
    assert decode_learned(alpaca) == decode_learned(built) == answer + END_OF_TURN


def test_a_null_argument_is_learned(write_and_read):
    call = {"function": {"name": "f", "arguments": {"x": 1, "n": None}}}
    messages = [*make_turns("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    [sample] = write_and_read(
        [{"messages": messages}], "--chat-template", TEMPLATE_DIRECTORY / "qwen3.jinja"
    )
    assert '{"x": 1, "n": null}' in decode_learned(sample)


@pytest.mark.parametrize(
    ("suffix", "records"),
    [
        ("jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b"}]),
        ("csv", "prompt,chosen,rejected\nq,a,b\n"),
    ],
)
def test_plain_preferences_take_a_system_message(write_and_read, suffix, records):
    [sample] = write_and_read(records, "--system", "Hi", suffix=suffix)
    assert load_reference_tokenizer().decode(sample["prompt"]).startswith("<|im_start|>system\nHi")
    assert load_reference_tokenizer().decode(sample["rejected"]) == "b" + END_OF_TURN


def test_preference_with_partly_unlearned_answer_raises(write_and_read):
    chosen = [{"role": "assistant", "content": text, "weight": n} for n, text in enumerate("ab")]
    with pytest.raises(InputError, match="weight 0"):
        write_and_read(
            [{"prompt": make_turns("q"), "chosen": chosen, "rejected": TWO_EXCHANGES[3:]}]
        )


def test_chats_that_the_template_rejects_are_skipped_as_bad_records(write_and_read):
    records = [
        {"messages": m}
        for m in (make_turns("q", "a"), [*make_turns("q"), *TWO_EXCHANGES], make_turns("q", "c"))
    ]
    flags = "--chat-template", TEMPLATE_DIRECTORY / "gemma.jinja", "--skip-bad"
    assert [decode_learned(s)[0] for s in write_and_read(records, *flags)] == ["a", "c"]
    with pytest.raises(InputError, match="refuses 1 of 3"):
        write_and_read(records, *flags, "--max-bad", 0.2)


def test_append_requires_the_same_chat_rendering(tmp_path, tokenizer_directory):
    for mode in ("create", "append"):
        write_samples(
            tmp_path,
            [{"messages": TWO_EXCHANGES}],
            tokenizer=tokenizer_directory,
            chat=True,
            mode=mode,
        )
    with pytest.raises(InputError, match="another chat template"):
        write_samples(
            tmp_path,
            [{"messages": TWO_EXCHANGES}],
            tokenizer=tokenizer_directory,
            chat=Chat(learn="all"),
            mode="append",
        )
    assert len(read_samples(tmp_path)) == 2


def test_empty_spreadsheet_rows_are_dropped_before_chat_assembly(write_and_read):
    samples = write_and_read("instruction,input,output\nq,,a\n,,\nr,x,b\n,,\n", suffix="csv")
    assert list(map(decode_learned, samples)) == ["a" + END_OF_TURN, "b" + END_OF_TURN]
