"""`layout="prompt"` gives the ids of `apply_chat_template(add_generation_prompt=True)`."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from shardstream import (
    Chat,
    Corpus,
    InputError,
    Mix,
    OptionError,
    Prompt,
    ShardDataset,
    Stream,
    Writer,
    collect_outputs,
    compute_fields,
)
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

PROMPTS = [
    [make_question()],
    [{"role": "system", "content": "Be brief."}, make_question("Wie spät ist es?")],
    [make_question(), make_answer(), make_question("And then, after all of that?")],
    [make_question("How?")],
]


def render_prompt(messages, **options):
    tokenizer = load_tokenizer()
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids


def write_chats(directory, records, chat=True, **options):
    corpus = Corpus.records(write_records(directory / "data.jsonl", records), **options)
    return write_corpus(directory / "out", corpus, tokenizer=load_tokenizer(), chat=chat)


def read_prompts(source, layout="prompt", **options):
    """Return the unpadded rows in write order."""
    rows = {}
    for batch in ShardDataset(source, layout=layout, batch_size=3, **options):
        masks = batch["attention_mask"].bool()
        assert masks[:, -1].all()
        for index, ids, mask in zip(batch.indices, batch["input_ids"], masks, strict=True):
            rows[int(index)] = ids[mask].tolist()
    return [rows[index] for index in sorted(rows)]


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_training", "llama3_1"])
def test_prompts_equal_apply_chat_template(tmp_path, template):
    file = get_template(template)
    directory = write_chats(tmp_path, [{"prompt": prompt} for prompt in PROMPTS], Chat(file))
    expected = [render_prompt(prompt, chat_template=file.read_text()) for prompt in PROMPTS]
    assert read_prompts(directory) == expected


def test_prompt_has_its_tools_and_template_variables(tmp_path):
    messages = make_call_messages()[:-1]
    variables = {"enable_thinking": False}
    record = {"prompt": messages, "tools": TOOLS, "chat_template_kwargs": variables}
    file = get_template("qwen3")
    expected = render_prompt(messages, tools=TOOLS, chat_template=file.read_text(), **variables)
    assert read_prompts(write_chats(tmp_path, [record], Chat(file))) == [expected]
    with pytest.raises(InputError, match=r"line 1: .*no place for the tools"):
        write_chats(tmp_path / "out", [{"prompt": PROMPTS[0], "tools": TOOLS}])


def test_batches_generate_like_single_prompts_and_keep_the_references(tmp_path):
    records = [{"prompt": prompt, "answer": f"{n}th"} for n, prompt in enumerate(PROMPTS)]
    [batch] = ShardDataset(write_chats(tmp_path, records), layout="prompt", batch_size=4)
    assert batch.pop("answer") == [f"{index}th" for index in batch.indices]
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    model = GPT2LMHeadModel(config).eval()
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    for index, output in zip(batch.indices, model.generate(**batch, **options), strict=True):
        ids = torch.tensor([render_prompt(PROMPTS[index])])
        [expected] = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert output[-4:].tolist() == expected[-4:].tolist()


@pytest.mark.parametrize("style", ["chat", "completion", "preference"])
def test_training_data_gives_its_prompts(tmp_path, style):
    answers = [make_answer("So, yes. " * 9)]
    records = {
        "chat": [{"messages": prompt + answers} for prompt in PROMPTS],
        "completion": [{"prompt": prompt, "completion": answers} for prompt in PROMPTS],
        "preference": [
            {"prompt": prompt, "chosen": answers, "rejected": [make_answer("So, no.")]}
            for prompt in PROMPTS
        ],
    }[style]
    directory = write_chats(tmp_path, records, Chat(learn="last") if style == "chat" else True)
    expected = list(map(render_prompt, PROMPTS))
    assert read_prompts(directory) == expected
    # Only the prompt counts towards the limit.
    max_length = len(expected[3])
    short_prompts = [ids for ids in expected if len(ids) <= max_length]
    assert read_prompts(directory, max_length=max_length, too_long="drop") == short_prompts


def test_long_chat_keeps_its_start_and_its_generation_prompt(tmp_path):
    prompt = [make_question("Why? " * 50), make_answer(), make_question("How? " * 50)]
    [ids] = read_prompts(write_chats(tmp_path, [{"prompt": prompt}]), max_length=80)
    text = load_tokenizer().decode(ids)
    assert len(ids) == 80
    assert text.startswith("<|im_start|>system")
    assert text.endswith("How? <|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("max_length", [33, 40, 64])
def test_generation_prompt_survives_truncation(tmp_path, max_length):
    chat = Chat(get_template("qwen3"), options={"enable_thinking": False})
    directory = write_chats(tmp_path, [{"prompt": prompt} for prompt in PROMPTS], chat)
    for ids in read_prompts(directory, max_length=max_length):
        assert len(ids) <= max_length
        text = load_tokenizer().decode(ids)
        assert text.endswith("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_mix_of_prompts_and_chats_gives_the_prompts_of_both(tmp_path):
    prompts = write_chats(tmp_path, [{"prompt": PROMPTS[0]}])
    (tmp_path / "chats").mkdir()
    chats = write_chats(tmp_path / "chats", [{"messages": [*PROMPTS[1], make_answer()]}])
    rows = []
    for batch in ShardDataset(
        Mix({"prompts": prompts, "chats": chats}), layout="prompt", batch_size=2
    ):
        masks = batch["attention_mask"].bool()
        rows += [ids[mask].tolist() for ids, mask in zip(batch["input_ids"], masks, strict=True)]
    assert sorted(rows) == sorted(map(render_prompt, PROMPTS[:2]))


def test_augmented_chats_give_their_prompts(tmp_path):
    records = [{"messages": [*prompt, make_answer()]} for prompt in PROMPTS]
    directory = write_chats(tmp_path, records, Chat(learn="last"))

    def keep_sample(sample, rng):
        return sample

    expected = read_prompts(directory, max_length=60)
    assert read_prompts(directory, max_length=60, augment=keep_sample) == expected
    options = {"layout": "prompt", "batch_size": 2, "max_length": 60}
    truncated_count = ShardDataset(directory, **options).num_truncated
    assert (
        ShardDataset(directory, augment=keep_sample, **options).num_truncated == truncated_count > 0
    )


@pytest.mark.parametrize("repeats_prompt", [True, False])
def test_computed_field_holds_only_the_generated_tokens(tmp_path, repeats_prompt):
    directory = write_chats(tmp_path, [{"prompt": prompt} for prompt in PROMPTS])
    eos_id = load_tokenizer().eos_token_id

    def generate_answers(batch):
        prompts = batch.pop("input_ids")
        answers = torch.tensor([[70 + index, eos_id, eos_id] for index in batch.indices])
        if repeats_prompt:
            answers = torch.cat([prompts, answers], 1)
        return {"generated": answers}

    dataset = ShardDataset(directory, layout="prompt", batch_size=3)
    outputs = collect_outputs(dataset, generate_answers, progress=False)
    assert [output["generated"][-3] for output in outputs] == [70, 71, 72, 73]
    compute_fields(dataset, generate_answers, progress=False)
    generated = [list(sample["generated"]) for sample in read_samples(directory)]
    assert generated == [[70 + index, eos_id] for index in range(4)]
    assert read_prompts(directory) == list(map(render_prompt, PROMPTS))


def test_plain_prompt_has_no_eos_and_loses_its_start(tmp_path):
    tokenizer = load_tokenizer()
    records = [{"prompt": "abcdef", "ground_truth": "g", "id": 3}]
    directory = write_corpus(tmp_path / "a", Corpus.records(records), tokenizer=tokenizer)
    [batch] = ShardDataset(directory, layout="prompt", batch_size=1)
    assert batch["input_ids"].tolist() == [tokenizer.encode("abcdef")]
    assert batch["ground_truth"] == ["g"]
    pairs = Corpus.records([{"question": "abcdef", "answer": "g"}])
    directory = write_corpus(tmp_path / "b", pairs, tokenizer=tokenizer)
    layout = Prompt(separator=[7])
    assert read_prompts(directory, layout, max_length=4) == [[*tokenizer.encode("def"), 7]]


def test_prompts_come_from_a_template_a_writer_and_a_stream(tmp_path):
    expected = [render_prompt(PROMPTS[0])]
    options = {"user": "{q}", "fields": {"reference": "a"}}
    assert read_prompts(write_chats(tmp_path, [{"q": "Why?", "a": "So."}], **options)) == expected
    with Writer(tmp_path / "written", tokenizer=load_tokenizer(), chat=True) as writer:
        writer.write({"prompt": "Why?", "answer": "So."})
    assert read_prompts(tmp_path / "written") == expected
    corpus = Corpus.records([{"messages": [make_question(), make_answer()]}], chat="messages")
    stream = Stream.from_corpus(corpus, tokenizer=load_tokenizer(), chat=True)
    [batch] = stream.bucket(layout="prompt", batch_size=1, max_length=500)
    assert batch["input_ids"].tolist() == expected


def test_data_without_a_prompt_or_without_an_answer_raises(tmp_path):
    chat = [make_question(), make_answer()]
    with pytest.raises(InputError, match="line 2: the prompt must end with a message to answer"):
        write_chats(tmp_path, [{"prompt": PROMPTS[0]}, {"prompt": chat}])
    with pytest.raises(InputError, match="no assistant message"):
        write_chats(tmp_path, [{"messages": PROMPTS[0]}])
    directory = write_chats(tmp_path, [{"messages": chat}], Chat(learn="all"))
    with pytest.raises(OptionError, match="they have no prompt"):
        read_prompts(directory)
    directory = write_chats(directory, [{"prompt": PROMPTS[0]}])
    with pytest.raises((OptionError, InputError), match=r"(?i)no sample|all .*dropped"):
        list(ShardDataset(directory, layout="causal", batch_size=1))
