"""`pair` against Hugging Face's tokenizers, and in real models."""

from functools import cache

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from shardstream import Corpus, OptionError, Pair, ShardDataset, Tokenization
from tests.support import assert_each_once, read_corpus_rows, write_corpus, write_samples

MBERT = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
T5 = "google-t5/t5-small"
load_tokenizer = cache(AutoTokenizer.from_pretrained)
PAIRS = [("A man sleeps on a bench.", "He is awake."), ("Rain.", "It is wet outside, again.")]


def write_pairs(path, pairs, tokenizer, **extra):
    return write_samples(
        path, ({"src": a, "tgt": b, **extra} for a, b in pairs), tokenizer=tokenizer
    )


@pytest.fixture(scope="module", params=[MBERT, ROBERTA])
def real_pairs(request, real_data, tmp_path_factory):
    korean = Corpus.records(real_data / "kornlu/xnli.dev.ko.tsv", {"src": 1, "tgt": 2}, skip_rows=1)
    chinese = Corpus.records(real_data / "tatoeba-anki-cmn/cmn.txt", {"src": 1, "tgt": 2})
    pairs = read_corpus_rows(korean)[::36] + read_corpus_rows(chinese)[::300]
    return write_pairs(tmp_path_factory.mktemp("pairs"), pairs, request.param), pairs, request.param


def assert_equals_tokenizer_output(batch, tokenizer, pairs, **options):
    texts = map(list, zip(*(pairs[i] for i in batch.indices), strict=True))
    expected = tokenizer(*texts, return_tensors="pt", **options)
    assert batch.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(batch[key], value), key


@pytest.fixture(scope="module")
def get_truncatable_pairs(real_pairs, tmp_path_factory):
    """Cases that differ only in their padding share one dataset."""
    _, pairs, name = real_pairs
    tokenizer = load_tokenizer(name)

    @cache
    def get_truncatable_pairs(truncation, max_length):
        """Return the path and the pairs of a dataset in which the untruncated text always fits."""
        capacity = max_length - tokenizer.num_special_tokens_to_add(pair=True)
        fixed_index = 1 if truncation == "only_first" else 0
        kept = [pair for pair in pairs if len(tokenizer.tokenize(pair[fixed_index])) < capacity]
        return write_pairs(tmp_path_factory.mktemp(truncation), kept, name), kept

    return get_truncatable_pairs


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("padding", ["longest", "multiple", "max_length"])
@pytest.mark.parametrize("truncation", [None, "longest_first", "only_first", "only_second"])
def test_pair_equals_the_tokenizers_output(
    real_pairs, get_truncatable_pairs, truncation, padding, side
):
    path, pairs, name = real_pairs
    tokenizer = load_tokenizer(name)
    max_length = 32 if truncation else 800
    if truncation in ("only_first", "only_second"):  # both raise if the other text is too long
        with pytest.raises(OptionError, match="however much of"):
            ShardDataset(
                path, batch_size=8, max_length=max_length, layout=Pair(truncation=truncation)
            )
        path, pairs = get_truncatable_pairs(truncation, max_length)
    padding_options = {"padding": padding, "padding_side": side}
    if padding == "multiple":
        padding_options |= {"padding": "longest", "pad_to_multiple_of": 8}
    layout = Pair(
        truncation=truncation or "longest_first", special_tokens_mask=True, **padding_options
    )
    dataset = ShardDataset(path, batch_size=32, max_length=max_length, layout=layout)
    assert bool(dataset.num_truncated) == bool(truncation)
    assert_each_once(dataset, len(pairs))
    tokenizer_options = {"truncation": truncation or False, "return_special_tokens_mask": True}
    if truncation or padding == "max_length":
        tokenizer_options["max_length"] = max_length
    for batch in dataset:
        assert_equals_tokenizer_output(
            batch, tokenizer, pairs, **padding_options, **tokenizer_options
        )


def test_an_odd_capacity_is_divided_as_the_tokenizer_divides_it(real_pairs, tmp_path):
    _, pairs, name = real_pairs
    # The tokenizer builds every combination of the truncated parts, so long pairs are slow.
    pairs = [pair for pair in pairs if sum(map(len, pair)) < 50]
    path = write_pairs(tmp_path, pairs, name)
    length_differences = {
        len(load_tokenizer(name).tokenize(a)) - len(load_tokenizer(name).tokenize(b))
        for a, b in pairs
    }
    assert min(length_differences) < 0 < max(length_differences)
    for max_length in (9, 10, 21):
        for batch in ShardDataset(path, batch_size=64, max_length=max_length, layout="pair"):
            options = {"padding": True, "truncation": True, "max_length": max_length}
            assert_equals_tokenizer_output(batch, load_tokenizer(name), pairs, **options)


@pytest.mark.parametrize("name", [MBERT, ROBERTA, T5])
def test_types_and_lengths_of_pairs_and_single_texts_equal_the_tokenizers(tmp_path, name):
    tokenizer = load_tokenizer(name)
    path = write_pairs(tmp_path / "two", PAIRS, name)
    [batch] = ShardDataset(path, batch_size=2, layout=Pair(token_type_ids=True, length=True))
    assert torch.equal(batch.pop("length"), batch["attention_mask"].sum(1))
    assert_equals_tokenizer_output(
        batch, tokenizer, PAIRS, padding=True, return_token_type_ids=True
    )
    write_samples(tmp_path / "one", [{"src": a} for a, _ in PAIRS], tokenizer=name)
    for source, layout in ((tmp_path / "one", "pair"), (path, Pair(second=None))):
        [batch] = ShardDataset(source, batch_size=2, layout=layout, max_length=6)
        options = {"padding": True, "truncation": True, "max_length": 6}
        assert_equals_tokenizer_output(batch, tokenizer, [pair[:1] for pair in PAIRS], **options)


def test_a_task_prefix_stays_before_its_text(tmp_path):
    tasks = {"src": Tokenization(T5, prefix="premise: "), "tgt": Tokenization(T5, prefix="claim: ")}
    [batch] = ShardDataset(write_pairs(tmp_path, PAIRS, tasks), batch_size=2, layout="pair")
    pairs = [(f"premise: {a}", f"claim: {b}") for a, b in PAIRS]
    assert_equals_tokenizer_output(batch, load_tokenizer(T5), pairs, padding=True)


def test_encoded_texts_are_joined_unchanged_and_keep_their_last_id(tmp_path):
    write_samples(tmp_path, [{"src": [101, 5, 6, 7, 102], "tgt": [8, 9, 102]}], eos_id=102)
    [batch] = ShardDataset(tmp_path, batch_size=1, layout="pair", max_length=6)
    assert batch["input_ids"].tolist() == [[101, 5, 102, 8, 9, 102]]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize(("labels", "class_count"), [(["yes", "no"], 2), (["0.5", "4.25"], 1)])
def test_a_bert_classifier_accepts_the_batches(tmp_path, labels, class_count):
    records = [{"a": a, "b": b, "y": y} for (a, b), y in zip(PAIRS, labels, strict=True)]
    path = write_corpus(
        tmp_path, Corpus.records(records, {"src": "a", "tgt": "b"}, label="y"), tokenizer=MBERT
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=120_000, intermediate_size=8, num_labels=class_count, **sizes)
    model = BertForSequenceClassification(config).eval()

    def sum_losses(**options):
        return sum(model(**b).loss * b.num_tokens for b in ShardDataset(path, **options))

    unbatched_loss = sum_losses(batch_size=1, layout="pair")
    torch.testing.assert_close(sum_losses(max_tokens=99, layout="pair"), unbatched_loss)
    if class_count > 1:
        torch.testing.assert_close(
            sum_losses(max_tokens=99, layout=Pair(shapes=[32])), unbatched_loss
        )
    else:
        with pytest.raises(OptionError, match="cannot ignore a score"):
            sum_losses(max_tokens=99, layout=Pair(shapes=[32]))
