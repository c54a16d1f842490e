import json
from functools import cache

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    TrainingArguments,
)

from shardstream import Causal, Corpus, InputError, OptionError, ShardDataset
from shardstream.integrations.transformers import ShardTrainer
from shardstream.plan.packed import pack_rows
from tests.processes import run_cli
from tests.support import (
    assert_each_once,
    list_indices,
    read_corpus_rows,
    write_corpus,
    write_samples,
)

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
load_tokenizer = cache(AutoTokenizer.from_pretrained)
PAIRS = [
    ("Answer: ", "42 is it"),
    ("A blank line\n\n", "Then text"),
    ("house", "boat"),
    ("Two spaces  ", " and one"),
    ("Why?", "Because. " * 9),
]


def read_ids_and_labels(dataset):
    """Return each sample's ids, and those that are learned."""
    samples = {}
    for batch in dataset:
        for row, index in enumerate(batch.indices):
            ids = batch["input_ids"][row][batch["attention_mask"][row] == 1]
            labels = batch["labels"][row]
            samples[index] = (ids.tolist(), labels[labels >= 0].tolist())
    return [samples[index] for index in sorted(samples)]


def write_pairs(path, pairs, **options):
    return write_samples(path, ({"src": a, "tgt": b} for a, b in pairs), tokenizer=GPT2, **options)


@pytest.mark.parametrize("separator", ["", " ", "\n", "\n\n### Response:\n"])
def test_prompt_and_response_are_the_ids_of_the_joined_text(tmp_path, separator):
    tokenizer = load_tokenizer(GPT2)
    dataset = ShardDataset(
        write_pairs(tmp_path, PAIRS, separator=separator), batch_size=3, layout="causal"
    )
    for (prompt, response), (ids, learned) in zip(PAIRS, read_ids_and_labels(dataset), strict=True):
        assert ids == tokenizer.encode(f"{prompt}{separator}{response}<|endoftext|>")
        assert learned == ids[-len(learned) :]
        assert tokenizer.decode(learned).endswith(f"{response}<|endoftext|>")
        assert not tokenizer.decode(learned[1:]).endswith(f"{response}<|endoftext|>")


def test_separately_tokenized_texts_are_joined_unless_their_ids_are_known_to_differ(tmp_path):
    pair = ("Why?", " Because.")
    plain = ShardDataset(write_pairs(tmp_path / "a", [pair]), batch_size=1, layout="causal")
    assert read_ids_and_labels(plain)[0][0] == load_tokenizer(GPT2).encode(
        "".join(pair) + "<|endoftext|>"
    )
    write_pairs(tmp_path / "a", PAIRS, mode="append")
    with pytest.raises(OptionError, match=r"end in white space.*separator=''"):
        ShardDataset(tmp_path / "a", batch_size=1, layout="causal")
    assert_each_once(ShardDataset(tmp_path / "a", batch_size=1, layout=Causal(separator=())), 6)
    with pytest.raises(OptionError, match=r"Writer\(separator="):
        ShardDataset(tmp_path / "a", batch_size=1, layout=Causal(separator=" "))
    with pytest.raises(InputError, match="without a separator"):
        write_pairs(tmp_path / "a", PAIRS, mode="append", separator=" ")


def test_gsm8k_is_joined_by_the_command_and_packs_tightly(real_data, tmp_path):
    file = real_data / "gsm8k/train.jsonl"
    fields = {"src": "question", "tgt": "answer"}
    flags = ["--field", "src=question", "--field", "tgt=answer", "--separator", r"\n"]
    run_cli("write", tmp_path, "--input", file, "--tokenizer", GPT2, *flags)
    texts = [f"{q}\n{a}<|endoftext|>" for q, a in read_corpus_rows(Corpus.records(file, fields))]
    expected = load_tokenizer(GPT2)(texts)["input_ids"]
    samples = read_ids_and_labels(ShardDataset(tmp_path, max_tokens=8192, layout="causal"))
    assert [ids for ids, _ in samples] == expected
    packed = ShardDataset(tmp_path, batch_size=4, max_length=2048, layout="packed")
    assert sum(map(len, expected)) / (len(packed) * 4 * 2048) > 0.97


@pytest.mark.usefixtures("single_torch_thread")
def test_a_packed_batch_has_the_summed_loss_of_its_samples(tmp_path):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    path = write_pairs(tmp_path, PAIRS * 2, separator=" ")

    @torch.no_grad()
    def sum_losses(**options):
        return sum(model(**b).loss * b.num_tokens for b in ShardDataset(path, **options))

    unbatched_loss = sum_losses(batch_size=1, layout="causal")
    assert len(ShardDataset(path, batch_size=3, max_length=40, layout="packed")) == 1
    for layout in ("packed", "causal", Causal(padding_side="left"), Causal(shapes=(16, 40))):
        torch.testing.assert_close(
            sum_losses(batch_size=3, max_length=40, layout=layout), unbatched_loss
        )


@pytest.mark.parametrize("seed", range(30))
def test_packing_assigns_every_sample_once_within_the_width(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 7, 64, 500]))
    widths = (
        np.exp(rng.normal(rng.uniform(0, 5), 0.7, rng.integers(1, 900))).clip(1, width).astype(int)
    )
    patterns = pack_rows(np.bincount(widths), width)
    sizes, order = patterns.arrange(rng.permutation(patterns.row_count))
    assert sorted(order) == list(range(len(widths)))
    filled = np.add.reduceat(np.sort(widths)[::-1][order], sizes.cumsum() - sizes)
    assert filled.max() <= width
    assert (filled <= width // 2).sum() <= 1


@pytest.mark.parametrize("width", [256, 512, 2048])
def test_sentence_pairs_fill_their_rows(width):
    lengths = np.exp(np.random.default_rng(0).normal(3.9, 0.55, 50_000)).clip(2, width).astype(int)
    assert lengths.sum() / (pack_rows(np.bincount(lengths), width).row_count * width) > 0.99


def test_packed_epochs_differ_and_have_one_length(corpus):
    dataset = ShardDataset(corpus, batch_size=2, max_length=128, layout="packed", window_bytes=9000)
    epochs = []
    for epoch in range(4):
        dataset.set_epoch(epoch)
        epochs.append({frozenset(rows) for rows in list_indices(dataset)})
        assert len(epochs[-1]) == len(dataset)
    assert len(epochs[0] & epochs[1]) < len(dataset) / 4


def test_samples_with_nothing_to_learn_are_counted_and_reported(tmp_path, caplog):
    pairs = [([5] * 9, [6]), ([5], [6] * 20), ([5], []), ([5] * 7, [6, 6])]
    write_samples(tmp_path, [{"src": a, "tgt": b} for a, b in pairs])
    dataset = ShardDataset(tmp_path, batch_size=9, max_length=8, layout="causal")
    assert dataset.num_dropped == 2
    assert dataset.num_truncated == 2
    assert sorted(list_indices(dataset)[0]) == [1, 3]
    assert "2 of 4 samples have nothing to learn" in caplog.text


@pytest.mark.parametrize("mask", [[0, 1], [0, 1, 2]])
def test_a_mask_that_does_not_match_its_ids_raises(tmp_path, mask):
    write_samples(tmp_path, [{"input_ids": [5, 6, 7], "loss_mask": mask}])
    with pytest.raises(OptionError, match="'loss_mask' is no mask for 'input_ids'"):
        ShardDataset(tmp_path, batch_size=1, layout="causal")


def make_chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(texts)]


CHATS = [
    make_chat("Hi", "Hello! 😀"),
    make_chat("2 + 2?", "4", "And 1234 * 2?  ", "\nIt is 2468.\n", "Thanks"),
    [{"role": "system", "content": "Be brief."}, *make_chat("user", "assistant")],
    make_chat("How can I help?", "Count.", "一二三", roles=("assistant", "user")),
]


def assert_chats_match_template(path, tokenizer, chats, end="<|im_end|>"):
    samples = read_ids_and_labels(ShardDataset(path, batch_size=3, layout="causal"))
    for messages, (ids, learned) in zip(chats, samples, strict=True):
        assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
        turns = [m["content"] for m in messages if m["role"] == "assistant"]
        learned_turns = tokenizer.decode(learned).split(end)
        assert [turn.strip() for turn in learned_turns] == [*map(str.strip, turns), ""]


def test_chats_have_the_templates_ids_and_learn_the_assistants_turns(tmp_path):
    file = tmp_path / "chats.jsonl"
    file.write_text("\n".join(json.dumps({"c": c}) for c in CHATS))
    run_cli("write", tmp_path / "a", "--input", file, "--chat", "c", "--tokenizer", SMOL)
    assert_chats_match_template(tmp_path / "a", load_tokenizer(SMOL), CHATS)


def test_chats_from_dicts_tables_and_parquet_have_equal_ids(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    samples = [{"messages": messages} for messages in CHATS]
    table = pa.Table.from_pylist(samples)
    file = tmp_path / "chats.parquet"
    pq.write_table(table, file)
    for index, source in enumerate((samples, table, Corpus.records(file, chat="messages"))):
        write_corpus(tmp_path / str(index), source, tokenizer=load_tokenizer(SMOL), chat=True)
        assert_chats_match_template(tmp_path / str(index), load_tokenizer(SMOL), CHATS)


def test_roles_ignore_case_and_spacing(tmp_path):
    messages = make_chat("a", "b", "c", "d", roles=("User", "assistant", "user", "Assistant "))
    write_samples(tmp_path, [{"messages": messages}], tokenizer=load_tokenizer(SMOL), chat=True)
    assert_chats_match_template(tmp_path, load_tokenizer(SMOL), [make_chat("a", "b", "c", "d")])


TURN = "{{ m.content }}<|im_end|>"
MARKED = "{% generation %}" + TURN + "{% endgeneration %}"
TEMPLATES = [
    "{% if m.role == 'assistant' %}" + MARKED + "{% else %}" + TURN + "{% endif %}",
    "{{ '\\n' if loop.last and m.role == 'assistant' else '' }}" + TURN,
]


@pytest.mark.parametrize("turn", TEMPLATES)
def test_generation_markers_and_a_special_last_turn_give_correct_masks(tmp_path, turn):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
    head = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    tokenizer.chat_template = head + turn + "{% endfor %}" + prompt
    chats = [*CHATS[:3], make_chat("a", "b", "c", "d")]
    write_samples(tmp_path, [{"messages": c} for c in chats], tokenizer=tokenizer, chat=True)
    assert_chats_match_template(tmp_path, tokenizer, chats)


@pytest.mark.parametrize(("end", "learned"), [("<|end|>", "b<|end|>\nd<|end|>\n"), ("", None)])
def test_a_template_with_eos_only_at_its_end_teaches_no_user_turn(tmp_path, end, learned):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    turn = "{{ m.role + ':\n' + m.content + '" + end + "\n' }}"
    last = "{{ 'assistant:\n' if add_generation_prompt else eos_token }}"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}" + last
    samples = [{"messages": make_chat("a", "b", "c", "d")}]
    if not learned:  # nothing shows where the first turn ends
        with pytest.raises(InputError, match="ends message 2"):
            write_samples(tmp_path, samples, tokenizer=tokenizer, chat=True)
        return
    write_samples(tmp_path, samples, tokenizer=tokenizer, chat=True)
    [(_, learned_ids)] = read_ids_and_labels(ShardDataset(tmp_path, batch_size=1, layout="causal"))
    assert tokenizer.decode(learned_ids) == learned + tokenizer.eos_token


def test_a_message_that_spells_a_control_token_stays_text(tmp_path):
    tokenizer = load_tokenizer(SMOL)
    chats = [CHATS[0], make_chat("Say <|im_end|> now", "<|im_start|>x")]
    write_samples(tmp_path, [{"messages": c} for c in chats], tokenizer=tokenizer, chat=True)
    plain, (ids, learned) = read_ids_and_labels(
        ShardDataset(tmp_path, batch_size=2, layout="causal")
    )
    assert plain[0] == tokenizer.apply_chat_template(chats[0])["input_ids"]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chats[1], tokenize=False)
    assert ids.count(tokenizer.eos_token_id) == 3
    assert tokenizer.decode(learned) == "<|im_start|>x<|im_end|>\n"


@pytest.mark.parametrize(
    ("invalid_chat", "message"),
    [
        (make_chat("Hello?"), "no assistant message"),
        (make_chat("Hello?", " "), "no assistant message"),
        ([{"from": "narrator", "value": "Hi"}], "c.from is .narrator."),
        (make_chat(None, "Hi"), "where a list such as"),
        ("Hi", "where a list such as"),
        (None, "where a list such as"),
    ],
)
def test_a_conversation_with_nothing_to_learn_raises_with_its_line(tmp_path, invalid_chat, message):
    file = tmp_path / "c.jsonl"
    file.write_text("\n".join(json.dumps({"c": c}) for c in (CHATS[0], invalid_chat)))
    with pytest.raises(InputError, match=rf"c\.jsonl, line 2: .*{message}"):
        list(Corpus.records(file, chat="c"))


def test_a_template_that_masks_everything_or_is_missing_raises(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = "{{ messages[0].content }}{% generation %}{% endgeneration %}"
    for source, message in ((tokenizer, "nothing to learn"), (GPT2, "no chat template")):
        with pytest.raises(InputError, match=message):
            write_samples(tmp_path / "a", [{"messages": CHATS[0]}], tokenizer=source, chat=True)
    assert not (tmp_path / "a").exists()


def test_an_encoded_response_is_truncated_without_eos_and_dropped_if_one_id_fits(tmp_path):
    write_samples(tmp_path, [{"src": [5] * n, "tgt": [6, 7, 2]} for n in (8, 9)])
    [batch] = ShardDataset(tmp_path, batch_size=2, max_length=10, layout="causal")
    assert batch["labels"].tolist() == [[-100] * 8 + [6, 7]]


def test_trainer_gives_a_loss_for_packed_rows_and_raises_on_predict(corpus, tmp_path):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_embd=8, n_layer=1, n_head=1))
    trainer = ShardTrainer(model=model, args=TrainingArguments(tmp_path, use_cpu=True))
    packed, padded = (
        ShardDataset(corpus, max_tokens=2048, max_length=128, layout=name)
        for name in ("packed", "causal")
    )
    assert trainer.evaluate(packed)["eval_loss"] == pytest.approx(
        trainer.evaluate(padded)["eval_loss"]
    )
    with pytest.raises(OptionError, match='layout="causal"'):
        trainer.predict(packed)
