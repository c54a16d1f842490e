"""Stored masks and labels decide what is learned, and truncation keeps a chat's structure."""

import random
import re

import pytest
from transformers import AutoTokenizer

from shardstream import (
    Causal,
    Corpus,
    Fields,
    InputError,
    Mix,
    OptionError,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    Source,
    Stream,
    Tokenization,
)
from shardstream.inspection.replay import open_reader_for_state, replay_last_steps
from tests.support import list_real_indices, write_corpus, write_samples

MASKED_PAIR = {"src": [5, 6], "tgt": [7, 8, 9], "loss_mask": [0, 1, 1]}


def test_seq2seq_applies_a_stored_mask_and_feeds_masked_ids_to_the_decoder(tmp_path):
    write_samples(tmp_path, [MASKED_PAIR])
    with pytest.raises(OptionError, match="decoder_start_id=model"):
        list(ShardDataset(tmp_path, batch_size=1))
    source = Source(tmp_path, tags={"tgt": 4})
    [batch] = ShardDataset(source, layout=Seq2Seq(decoder_start_id=2), batch_size=1)
    assert batch["labels"].tolist() == [[4, -100, 8, 9]]
    assert batch["decoder_input_ids"].tolist() == [[2, 4, 7, 8]]
    assert batch.num_tokens == 3
    [batch] = ShardDataset(tmp_path, layout=Seq2Seq(mask=False), batch_size=1)
    assert batch["labels"].tolist() == [[7, 8, 9]]


@pytest.mark.parametrize(
    ("sample", "layout", "message"),
    [
        (MASKED_PAIR, Causal("src", "tgt"), "mask=False"),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, Causal(response="input_ids"), "mask=False"),
        (MASKED_PAIR | {"loss_mask": [1]}, Seq2Seq(decoder_start_id=0), "no mask for 'tgt'"),
        ({"prompt": [5], "chosen": [6], "rejected": [7], "loss_mask": [1]}, "preference", "None"),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, "bi_encoder", "token field 'src'"),
        ({"src": [5], "tgt": [6], "labels": 1}, Causal(keep=["labels"]), "Rename the field"),
    ],
)
def test_stored_field_that_would_be_ignored_or_misread_raises(tmp_path, sample, layout, message):
    with pytest.raises(OptionError, match=message):
        list(ShardDataset(write_samples(tmp_path, [sample]), layout=layout, batch_size=1))


def test_causal_ignores_a_mask_on_request(tmp_path):
    [batch] = ShardDataset(
        write_samples(tmp_path, [MASKED_PAIR]), layout=Causal(mask=False), batch_size=1
    )
    assert batch["labels"].tolist() == [[-100, -100, 7, 8, 9]]


def test_fields_keeps_a_mask_aligned_under_truncation_and_padding(tmp_path):
    samples = [
        {"input_ids": [5, 6, 7, 8, 2], "loss_mask": [0, 0, 0, 1, 1]},
        {"input_ids": [5], "loss_mask": [1]},
    ]
    write_samples(tmp_path, samples, pad_id=1, eos_id=2)
    [batch] = ShardDataset(tmp_path, layout=Fields(), batch_size=2, max_length=3, shuffle=False)
    assert batch["input_ids"].tolist() == [[5, 6, 2], [5, 1, 1]]
    assert batch["loss_mask"].tolist() == [[0, 0, 1], [1, 0, 0]]


def test_seq2seq_raises_if_a_task_prefix_would_become_labels(tmp_path):
    plain = Tokenization("google-t5/t5-small")
    prefixed = Tokenization("google-t5/t5-small", prefix="translate German to English: ")
    write_samples(
        tmp_path, [{"src": "Haus", "tgt": "house"}], tokenizer={"src": prefixed, "tgt": plain}
    )
    with pytest.raises(OptionError, match="would become labels"):
        list(ShardDataset(tmp_path, layout=Seq2Seq("tgt", "src"), batch_size=1))


def test_truncation_by_the_limit_of_one_side_is_counted(tmp_path, caplog):
    samples = [{"src": [5] * length, "tgt": [6] * 9} for length in (3, 4, 5, 8)]
    layout = Seq2Seq(max_source_length=4)
    dataset = ShardDataset(write_samples(tmp_path, samples), layout=layout, batch_size=4)
    assert (dataset.num_truncated, dataset.num_truncated_tokens) == (2, 5)
    list(Stream(samples).bucket(layout=layout, batch_size=4))
    assert "2 were truncated" in caplog.text


def make_rated_answers(labels):
    return [{"src": [5], "tgt": [100 + i, 6], "label": label} for i, label in enumerate(labels)]


def list_learned_answers(batches):
    labels = (label for batch in batches for label in batch["labels"].ravel().tolist())
    return sorted(label - 100 for label in labels if label >= 100)


@pytest.mark.parametrize("layout", ["causal", "packed"])
def test_undesirable_answers_are_dropped_and_counted(tmp_path, layout, caplog):
    # The second block has no desirable answer.
    labels = [True, False, True, False, False, False, True]
    samples = make_rated_answers(labels)
    path = write_samples(tmp_path / "kto", samples, block_samples=3)
    options = {"layout": layout, "max_length": 8}
    for too_long in ("truncate", "split"):
        dataset = ShardDataset(path, batch_size=2, too_long=too_long, **options)
        assert list_learned_answers(dataset) == sorted(list_real_indices(dataset)) == [0, 2, 6]
        assert (dataset.num_samples, dataset.num_dropped) == (3, 4)
    assert "4 samples have label=false" in caplog.text

    for source in (samples, ShardDataset(path)):
        assert list_learned_answers(Stream(source).bucket(batch_size=2, **options)) == [0, 2, 6]
    assert "4 were dropped" in caplog.text

    by_index = RandomAccessDataset(path, **options)
    assert list_learned_answers([by_index.collate(list(by_index))]) == [0, 2, 6]
    assert by_index.num_dropped == 4
    with pytest.raises(InputError, match="label=false"):
        by_index.collate(samples)

    unrated = write_samples(tmp_path / "plain", [{"src": [5], "tgt": [150, 6]}])
    mix = Mix({"kto": path, "plain": unrated})
    assert list_learned_answers(ShardDataset(mix, batch_size=2, **options)) == [0, 2, 6, 50]


@pytest.mark.parametrize(
    ("labels", "layout"),
    [
        ([1, 0, 0], Causal(keep=["label"])),
        ([1, 0, 0], Causal(drop_undesirable=False)),
        ([1, 0, 0], Causal(response="tgt")),
        ([1, 0, 2], Causal()),
        ([1.0, 0.0, 0.0], Causal()),
    ],
)
def test_other_labels_drop_nothing(tmp_path, labels, layout):
    samples = make_rated_answers(labels)
    write_samples(tmp_path, samples)
    by_index = RandomAccessDataset(tmp_path, layout=layout)
    for batches in (
        ShardDataset(tmp_path, layout=layout, batch_size=2),
        Stream(samples).bucket(layout=layout, batch_size=2),
        [by_index.collate([sample]) for sample in by_index],
    ):
        assert list_learned_answers(batches) == [0, 1, 2]


def test_labels_that_leave_nothing_or_turn_out_to_be_classes_raise(tmp_path):
    write_samples(tmp_path, make_rated_answers([0, 0]))
    with pytest.raises(OptionError, match="drop_undesirable=False"):
        list(ShardDataset(tmp_path, layout="causal", batch_size=2))
    stream = Stream(make_rated_answers([0, 1] * 50 + [2])).bucket(layout="causal", batch_size=2)
    with pytest.raises(InputError, match="Sample 100 has label=2"):
        list(stream)


def test_shortened_chat_prompt_keeps_its_opening_and_complete_turn_markers(tmp_path):
    rng = random.Random(0)
    records = []
    for _ in range(40):
        prompt = [{"role": "system", "content": "Be brief."}]
        for role in ["user", "assistant"] * rng.randrange(4) + ["user"]:
            words = rng.choices(["red", "green", "blue"], k=rng.choice([2, 30, 150]))
            prompt.append({"role": role, "content": " ".join(words)})
        prompt[-1]["content"] += " Why?"
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("Yes.", "No."))
        records.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})

    tokenizer_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = write_corpus(
        tmp_path / "out", Corpus.records(records), tokenizer=tokenizer_name, chat=True
    )
    dataset = ShardDataset(path, layout="preference", batch_size=1, max_length=100)
    pattern = re.compile(
        r"<\|im_start\|>system\nBe brief\.<\|im_end\|>\n"
        r"(<\|im_start\|>(user|assistant)\n[a-z ]+<\|im_end\|>\n)*"
        r"<\|im_start\|>user\n[a-z ]+ Why\?<\|im_end\|>\n<\|im_start\|>assistant\n"
        r"(Yes|No)\.<\|im_end\|>\n"
    )
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    full_count = 0
    for batch in dataset:
        full_count += batch["input_ids"].shape[1] == 100
        for text in tokenizer.batch_decode(batch["input_ids"]):
            assert pattern.fullmatch(text), text
    assert full_count >= dataset.num_truncated > 20


def test_tags_of_one_source_shorten_no_prompt_of_another(tmp_path):
    write_samples(
        tmp_path, [{"prompt": [11, 12, 13, 14, 15, 16], "chosen": [21, 22], "rejected": [31]}]
    )
    mix = Mix({"plain": tmp_path, "tagged": Source(tmp_path, tags={"prompt": 5})})
    dataset = ShardDataset(mix, layout="preference", batch_size=1, max_length=8, shuffle=False)
    assert [batch["input_ids"][0].tolist() for batch in dataset] == [
        [11, 12, 13, 14, 15, 16, 21, 22],
        [5, 12, 13, 14, 15, 16, 21, 22],
    ]
    assert dataset.num_truncated == 1


@pytest.mark.parametrize(
    ("layout", "has_mask"),
    [
        (Causal(), False),
        (Causal(drop_undesirable=False), False),
        (Causal(keep=["label"]), False),
        (Causal(mask=False), True),
        (Seq2Seq(mask=False), True),
        (Seq2Seq(decoder_start_id=0), True),
    ],
)
def test_state_replays_the_samples_that_its_layout_selected(tmp_path, layout, has_mask):
    samples = make_rated_answers([0, 1, 1] * 5)
    if has_mask:
        samples = [sample | {"loss_mask": [0, 1]} for sample in samples]
    batch = next(iter(ShardDataset(write_samples(tmp_path, samples), layout=layout, batch_size=3)))
    [step] = replay_last_steps(*open_reader_for_state(tmp_path, batch.state), None)
    assert step.indices == batch.indices.tolist()
