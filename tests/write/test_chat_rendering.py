"""Each piece of a conversation reaches the ids and the right side of the mask, or is an error."""

import json
from functools import cache
from itertools import compress

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from shardstream import Chat, Corpus, Filters, InputError, OptionError, ShardDataset, Tokenization
from shardstream.integrations.transformers import prepare_model
from tests.layouts.test_chat_templates import TEMPLATE_DIRECTORY
from tests.processes import run_command
from tests.support import read_samples, write_corpus

END = "<|im_end|>\n"
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any"}}}
FUNCTION = {"name": "define", "description": "Looks a word up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_base_tokenizer():
    """Return a tokenizer with one id for each byte, which loads much faster than a model's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@cache
def load_tokenizer():
    tokenizer = make_base_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = get_template("smollm2").read_text()
    return tokenizer


def make_question(content="Why?"):
    return {"role": "user", "content": content}


def make_answer(content="So.", **keys):
    return {"role": "assistant", "content": content, **keys}


def make_call_messages(content=""):
    function = {"name": "define", "arguments": {"word": "ibex"}}
    call = {"id": "call00007", "type": "function", "function": function}
    result = {"role": "tool", "content": "A goat.", "tool_call_id": "call00007", "name": "define"}
    return [make_question(), make_answer(content, tool_calls=[call]), result, make_answer()]


def get_template(name):
    return TEMPLATE_DIRECTORY / f"{name}.jinja"


def decode_text(sample):
    return load_tokenizer().decode(sample["input_ids"])


def decode_learned(sample):
    return load_tokenizer().decode(list(compress(sample["input_ids"], sample["loss_mask"])))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def write_chats(tmp_path):
    """Write records with a template, which is the name of one of trl's or a Jinja source."""

    def write(records, template=None, *, split_turns=False, options=(), system=None, **keywords):
        if template and "{" in template:
            (tmp_path / "own.jinja").write_text(template)
            template = tmp_path / "own.jinja"
        elif template:
            template = get_template(template)
        corpus = Corpus.records(write_records(tmp_path / "data.jsonl", records), system=system)
        chat = Chat(template, split_turns=split_turns, options=dict(options))
        keywords.setdefault("tokenizer", load_tokenizer())
        write_corpus(tmp_path / "out", corpus, chat=chat, mode="overwrite", **keywords)
        return read_samples(tmp_path / "out")

    return write


@pytest.mark.parametrize(
    "answer",
    [make_answer("<think>\nHm.\n</think>\n\nSo."), make_answer(reasoning_content="Hm.")],
    ids=["inline", "key"],
)
def test_dropped_reasoning_raises_with_its_line_and_a_remedy_that_works(write_chats, answer):
    records = [{"messages": [make_question(), make_answer()]}] * 2
    records.append({"messages": [make_question(), answer]})
    message = r"data\.jsonl, line 3: .* leaves out the reasoning of message 2.*_distill_training"
    with pytest.raises(InputError, match=message):
        write_chats(records, "deepseek_r1_distill")
    samples = write_chats(records, "deepseek_r1_distill_training")
    assert decode_learned(samples[2]).startswith("Hm.\n</think>\n\nSo.")


def test_reasoning_that_repeats_the_answer_is_not_mistaken_for_it(write_chats):
    with pytest.raises(InputError, match="leaves out the reasoning"):
        write_chats([{"messages": [make_question(), make_answer(reasoning_content="So.")]}])


def test_reasoning_that_no_template_renders_can_be_ignored(tmp_path):
    messages = [make_question(), make_answer(reasoning_content="Hm.")]
    file = write_records(tmp_path / "data.jsonl", [{"messages": messages}])
    options = {"tokenizer": load_tokenizer(), "chat": True}
    with pytest.raises(InputError, match=r"ignore=.*reasoning_content"):
        write_corpus(tmp_path / "out", Corpus.records(file), **options)
    write_corpus(tmp_path / "out", Corpus.records(file, ignore="reasoning_content"), **options)
    assert list(map(decode_learned, read_samples(tmp_path / "out"))) == [f"So.{END}"]


def test_reasoning_outside_the_generation_tags_raises_until_thinking_is_on(write_chats):
    records = [{"messages": [make_question(), make_answer(reasoning_content="Hm.")]}]
    with pytest.raises(InputError, match=r"not learned.*enable_thinking"):
        write_chats(records, "qwen3_5_nothink_training")
    [sample] = write_chats(records, "qwen3_5_nothink_training", options={"enable_thinking": True})
    assert decode_learned(sample) == f"Hm.\n</think>\n\nSo.{END}"


def test_earlier_reasoning_is_counted_and_split_turns_learns_it(tmp_path):
    messages = []
    for number in range(3):
        messages += make_question(), make_answer(f"A{number}", reasoning_content=f"R{number}")
    file = write_records(tmp_path / "data.jsonl", [{"messages": messages}] * 2)
    load_tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags = ["--input", file, "--tokenizer", tmp_path / "tokenizer"]
    flags += "--chat-template", get_template("qwen3")
    summary = run_command("write", tmp_path / "whole", *flags, "--processes", 1)
    assert "dropped by the template in 4 earlier turns; --split-turns" in summary
    summary = run_command("write", tmp_path / "split", *flags, "--processes", 1, "--split-turns")
    assert "dropped" not in summary
    samples = read_samples(tmp_path / "split")
    expected = [f"<think>\nR{number}\n</think>\n\nA{number}{END}" for number in range(3)]
    assert list(map(decode_learned, samples)) == expected * 2
    source = get_template("qwen3").read_text()
    for sample, message_count in zip(samples, (2, 4, 6), strict=False):
        encoded = load_tokenizer().apply_chat_template(
            messages[:message_count], chat_template=source
        )
        assert sample["input_ids"] == encoded["input_ids"]


@pytest.mark.parametrize("min_split_bytes", [2**20, 1], ids=["sequential", "input splits"])
def test_split_turns_skips_unlearned_and_repeated_turns(tmp_path, monkeypatch, min_split_bytes):
    monkeypatch.setattr("shardstream.ingest.splits.MIN_SPLIT_BYTES", min_split_bytes)
    start = [make_question(), make_answer("No.", weight=0), make_question(), make_answer("Yes.")]
    files = [
        write_records(
            tmp_path / f"{text}.jsonl", [{"messages": [*start, make_question(), make_answer(text)]}]
        )
        for text in "ABC"
    ]
    path = write_corpus(
        tmp_path / "out",
        Corpus.records(files, chat="messages"),
        tokenizer=load_tokenizer(),
        chat=Chat(split_turns=True),
        filters=Filters(duplicates=True),
    )
    # Each input split has a shard of its own.
    assert len(list(path.glob("shard-*"))) == (3 if min_split_bytes == 1 else 1)
    expected = [text + END for text in ("Yes.", "A", "B", "C")]
    assert list(map(decode_learned, read_samples(path))) == expected


def test_a_rejected_turn_of_a_split_conversation_has_its_line(write_chats):
    valid = [make_question(), make_answer()]
    invalid = [make_question(), make_answer(reasoning_content="Hm."), *valid]
    with pytest.raises(InputError, match=r"data\.jsonl, line 2: "):
        write_chats([{"messages": valid}, {"messages": invalid}], split_turns=True)


def test_split_turns_raises_where_it_cannot_apply(write_chats):
    with pytest.raises(OptionError, match="split_turns"):
        Chat(learn="all", split_turns=True)
    sides = {name: [make_question(), make_answer(name)] for name in ("chosen", "rejected")}
    with pytest.raises(OptionError, match="split_turns"):
        write_chats([sides], split_turns=True)


def test_a_tool_result_inside_the_assistants_turn_is_not_learned(write_chats):
    [sample] = write_chats([{"messages": make_call_messages("Wait."), "tools": TOOLS}], "gemma4")
    assert "A goat." in decode_text(sample)
    learned = decode_learned(sample)
    assert "goat" not in learned
    assert "response:" not in learned
    assert all(text in learned for text in ("ibex", "Wait.", "So."))


def test_a_template_without_tools_is_blamed_and_its_remedy_works(write_chats):
    records = [{"messages": make_call_messages(), "tools": TOOLS}]
    with pytest.raises(InputError, match=r"no place for the tools.*\{tools\}"):
        write_chats(records, "deepseekv3")
    [sample] = write_chats(records, "deepseekv3", system="{tools}")
    assert "Looks a word up." in decode_text(sample)
    assert '{"word": "ibex"}' in decode_learned(sample)


def make_call_template(call_source):
    loop = "{% for c in m.tool_calls or [] %}{{ c.function.name }}" + call_source + "{% endfor %}"
    return CHATML.replace("CALLS", loop)


def test_arguments_are_json_where_a_template_would_render_a_python_literal(write_chats):
    template = make_call_template(" {{ c.function.arguments }}")
    [sample] = write_chats([{"messages": make_call_messages()}], template)
    assert decode_learned(sample).startswith('define {"word": "ibex"}<|im_end|>')


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (make_call_template(""), {"messages": make_call_messages()}, "leaves out 'word'"),
        ("llama3_1", {"messages": make_call_messages("Wait.")}, "the text of message 2"),
        (
            "{{ tools[0].function.name if tools }}" + make_call_template(""),
            {"messages": [make_question(), make_answer()], "tools": TOOLS},
            "leaves out 'Looks a word up.'",
        ),
        (
            "{% generation %}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
            "{% endgeneration %}",
            {"messages": [make_answer("Hi."), make_question(), make_answer()]},
            "user message 2 inside",
        ),
        (
            CHATML.replace(
                "{{ m.content }}CALLS", "{% generation %}{{ m.content }}{% endgeneration %}"
            ),
            {"messages": [make_question(), make_answer()]},
            "never learn to stop",
        ),
        (
            "smollm3",
            {"messages": [make_question(), make_answer()], "chat_template_kwargs": {"mood": 1}},
            "has no option 'mood'",
        ),
    ],
    ids=["arguments", "text", "definition", "mask", "stop token", "variable"],
)
def test_lost_content_raises_with_its_line(write_chats, template, record, message):
    with pytest.raises(InputError, match=rf"data\.jsonl, line 1: .*{message}"):
        write_chats([record], template)


def test_a_stop_token_of_several_ids_raises_until_it_is_added(write_chats):
    records = [{"messages": [make_question(), make_answer()]}]
    base = make_base_tokenizer()
    with pytest.raises(InputError, match=r"<\|im_end\|>, which is not one token"):
        write_chats(records, "smollm2", tokenizer=base)
    tokenization = Tokenization(base, added_special_tokens=["<|im_end|>"])
    [sample] = write_chats(records, "smollm2", tokenizer=tokenization)
    learned_ids = list(compress(sample["input_ids"], sample["loss_mask"]))
    assert learned_ids == [*base.encode("So."), len(base), *base.encode("\n")]


def test_the_summary_reports_the_split_stop_token_of_another_models_template(write_chats, tmp_path):
    write_chats([{"messages": [make_question(), make_answer()]}], "llama3")
    assert "--add-special-token '<|eot_id|>'" in run_command("info", tmp_path / "out")


def test_an_added_special_token_is_recognized_in_messages(write_chats):
    records = [{"messages": [make_question(), make_answer("<move>a<|im_start|>")]}]
    tokenizer = load_tokenizer()
    [sample] = write_chats(
        records, tokenizer=Tokenization(tokenizer, added_special_tokens=["<move>"])
    )
    learned_ids = list(compress(sample["input_ids"], sample["loss_mask"]))
    assert learned_ids[0] == len(tokenizer)
    assert tokenizer.convert_tokens_to_ids("<|im_start|>") not in learned_ids


def test_template_variables_apply_per_record(write_chats):
    messages = [make_question(), make_answer()]
    all_variables = [{"enable_thinking": False}, {}, {"enable_thinking": True}] * 2
    records = [{"messages": messages, "chat_template_kwargs": v} for v in all_variables]
    source = get_template("smollm3").read_text()
    for sample, variables in zip(write_chats(records, "smollm3"), all_variables, strict=True):
        encoded = load_tokenizer().apply_chat_template(messages, chat_template=source, **variables)
        assert sample["input_ids"] == encoded["input_ids"]


@pytest.mark.parametrize(
    ("template", "parts", "expected"),
    [
        (None, ["", "Né.", " Né. Oui."], " Né. Oui."),
        ("qwen3_5_nothink", ["\n A", " B", " B", " C"], "A B"),
        ("qwen3", ["<think>A", " B", "</think>C", " C"], "<think>\nA\n</think>\n\nC"),
    ],
)
def test_unlearned_parts_of_an_answer_are_outside_the_mask(write_chats, template, parts, expected):
    content = [
        {"type": "text", "text": text, "train": index % 2 == 0} for index, text in enumerate(parts)
    ]
    [sample] = write_chats([{"messages": [make_question(), make_answer(content)]}], template)
    assert decode_learned(sample) == expected + END


def test_a_model_must_stop_at_a_split_stop_token(write_chats, tmp_path, caplog):
    write_chats([{"messages": [make_question(), make_answer()]}], "llama3")
    assert "--add-special-token '<|eot_id|>'" in caplog.text
    config = GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(config)
    dataset = ShardDataset(tmp_path / "out", layout="causal", batch_size=1)
    with pytest.raises(OptionError, match=r"stop_strings = \['<\|eot_id\|>'\]"):
        prepare_model(model, dataset)
    model.generation_config.stop_strings = ["<|eot_id|>"]
    prepare_model(model, dataset)
