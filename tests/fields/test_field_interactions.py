"""Added fields, selection and cleaning, with lists of texts, prompts and packed rows."""

import numpy as np
import pytest

from shardstream import (
    BiEncoder,
    Causal,
    Corpus,
    Filters,
    InputError,
    Loader,
    OptionError,
    Prompt,
    ShardDataset,
    Source,
    add_fields,
    collect_outputs,
    compute_fields,
)
from tests.support import list_indices, read_samples, write_corpus, write_samples

PAIRS = [
    {"src": [10 + index] * (1 + index % 4), "tgt": [50 + index] * (1 + index % 3)}
    for index in range(10)
]
RANKINGS = [pair | {"negative": [[90], [91, 92]]} for pair in PAIRS]


def compute_scores(batch):
    return {"score": batch.indices / 2}


def make_text(seed, word_count):
    return " ".join(
        f"w{word}" for word in np.random.default_rng(seed).integers(0, 9999, word_count)
    )


def test_prompt_reads_an_added_field_only_if_it_is_named(tmp_path):
    def open_prompts(source, **options):
        return ShardDataset(source, layout=Prompt(**options), batch_size=3)

    write_samples(tmp_path, PAIRS)
    first_batch, *other_batches = Loader(open_prompts(tmp_path))
    assert compute_fields(open_prompts(Source(tmp_path, indices=range(4))), compute_scores) == 4
    assert compute_fields(open_prompts(tmp_path), compute_scores) == 6
    loader = Loader(open_prompts(tmp_path))
    loader.load_state_dict(first_batch.state)
    batches = list(loader)
    assert list_indices(batches) == list_indices(other_batches)
    assert batches[0].keys() == {"input_ids", "attention_mask"}
    scores = collect_outputs(open_prompts(tmp_path, keep=["score"]), lambda batch: batch["score"])
    assert scores == [index / 2 for index in range(10)]


def test_results_for_the_segments_of_packed_rows_are_refused(tmp_path):
    write_samples(tmp_path, PAIRS)
    dataset = ShardDataset(tmp_path, layout=Causal(pack=True), max_tokens=40, max_length=8)
    with pytest.raises(InputError, match="rows, and the batch has"):
        collect_outputs(dataset, lambda batch: batch["cu_seq_lens_q"][:-1])
    assert collect_outputs(dataset, lambda batch: batch.indices) == list(range(10))


def test_results_for_drawn_texts_are_refused(tmp_path):
    write_samples(tmp_path, RANKINGS)
    with pytest.raises(OptionError, match="texts that were drawn"):
        compute_fields(ShardDataset(tmp_path, layout=BiEncoder(), batch_size=3), compute_scores)
    dataset = ShardDataset(tmp_path, layout=BiEncoder(second=None, negatives=[]), batch_size=3)
    assert compute_fields(dataset, compute_scores) == 10


def test_a_single_text_can_be_like_a_list(tmp_path):
    write_samples(tmp_path, RANKINGS)
    add_fields(tmp_path, {"mined": [[7, 8]] * 10}, like={"mined": "negative"})
    samples = read_samples(Source(tmp_path, fields={"negative": None}))
    assert [sample["mined"] for sample in samples] == [[7, 8]] * 10


@pytest.mark.parametrize(("first", "second"), [(None, "tgt"), ("tgt", None), ("tgt", "src")])
def test_filling_a_field_with_another_like_is_refused(tmp_path, first, second):
    def compute(source, like_name):
        return compute_fields(
            ShardDataset(source, batch_size=2),
            lambda batch: {"new": [[7, 2, 0]] * len(batch.indices)},
            like={"new": like_name},
        )

    # Each side ends in its own EOS.
    write_samples(tmp_path, [{"src": [5, 3], "tgt": [6, 2]}] * 4)
    compute(Source(tmp_path, indices=[0, 1]), first)
    with pytest.raises(OptionError, match="other special tokens"):
        compute(tmp_path, second)
    if first and second:
        with pytest.raises(OptionError, match="other special tokens"):
            add_fields(tmp_path, {"new": [[7]] * 2}, like={"new": second})
    assert compute(tmp_path, first) == 2


def test_the_length_of_a_list_of_strings_is_that_of_its_longest_item(tmp_path):
    negatives = [["a", "b", "c", "d"], ["long text"], []]
    write_samples(tmp_path, [{"src": "q", "tgt": "p", "negative": texts} for texts in negatives])
    samples = read_samples(Source(tmp_path, where="length(negative) > 3"))
    assert [sample["negative"] for sample in samples] == [["long text"]]
    with pytest.raises(OptionError, match="needs the number or string 'negative'"):
        read_samples(Source(tmp_path, where="negative != 'a'"))


def test_shared_negatives_do_not_make_unrelated_queries_near_duplicates(tmp_path):
    negatives = [make_text(seed, 40) for seed in range(15)]
    records = [
        {"query": make_text(20 + index, 8), "pos": [make_text(30 + index, 40)], "neg": negatives}
        for index in range(4)
    ]
    near_copy = records[0] | {"query": records[0]["query"] + " please"}
    corpus = Corpus.records([*records, near_copy])
    write_corpus(tmp_path, corpus, filters=Filters(near_duplicates=0.8))
    queries = [sample["src"] for sample in read_samples(tmp_path)]
    assert queries == [record["query"] for record in records]
