"""`Source(context=...)` against a plain-Python answer, over seeded corpora, options and ranks."""

import pickle
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest

from shardstream import (
    Causal,
    Context,
    Mix,
    OptionError,
    RandomAccessDataset,
    Seq2Seq,
    ShardDataset,
    Source,
    SpanCorruption,
    StateError,
    SubwordSampling,
    add_fields,
    compute_fields,
    export,
)
from tests.support import list_indices, read_samples, simulate_workers, write_samples
from tests.tiny_tokenizer import save_tiny_tokenizer

START_ID = 1
SEQ2SEQ = Seq2Seq(decoder_start_id=START_ID)
CONTEXT = Context(by="document", previous=2, separator=2)
TAG = 1000
JOINING_IDS = [1001, 1002]
LAYOUTS = [
    SEQ2SEQ,
    replace(SEQ2SEQ, padding_free=True),
    replace(SEQ2SEQ, max_source_length=14),
    Causal(separator=JOINING_IDS),
    Causal(separator=JOINING_IDS, padding_free=True),
    Causal(separator=JOINING_IDS, pack=True),
]


def make_sentences(rng, count, start_probability=0.2):
    documents = (rng.random(count) < start_probability).cumsum().tolist()
    lengths = np.where(rng.random((count, 2)) < 0.05, 25, rng.integers(1, 7, (count, 2)))
    return [
        {
            "src": rng.integers(5, 999, source_length).tolist(),
            "tgt": rng.integers(5, 999, target_length).tolist(),
            "document": f"document {document}",
            "score": int(rng.integers(10)),
        }
        for document, (source_length, target_length) in zip(documents, lengths, strict=True)
    ]


def build_rows(sentences, selected, context, layout, max_length, tags=()):
    """Return, by index, each kept sample's model inputs and labels."""
    limit = max_length or 10**6
    source_limit = min(limit, getattr(layout, "max_source_length", None) or limit)
    rows = {}
    for index in selected:
        sample = sentences[index]
        first = index
        while (
            index - first < context.previous
            and first - 1 in selected
            and sentences[first - 1]["document"] == sample["document"]
        ):
            first -= 1
        for start in range(first, index + 1):
            source = [*tags]
            target = []
            for sentence in sentences[start:index]:
                source += [*sentence["src"], *context.separator]
                target += [*sentence["tgt"], *context.separator]
            source += sample["src"]
            if isinstance(layout, Causal):
                prompt = source + JOINING_IDS + target
                ids = prompt + sample["tgt"]
                labels = [-100] * len(prompt) + sample["tgt"]
                row = (ids[:limit], labels[:limit])
                fits = len(ids) <= limit
            else:
                labels = [-100] * len(target) + sample["tgt"]
                decoder_ids = [START_ID, *target, *sample["tgt"][:-1]]
                row = (source[:source_limit], labels[:limit], decoder_ids[:limit])
                fits = len(source) <= source_limit and len(labels) <= limit
            if fits:
                break
        if max(row[1]) >= 0:
            rows[index] = row
    return rows


def split_batch(batch):
    """Return the rows of each sample of `batch`, as `build_rows` does."""
    count = len(batch.indices)
    keys = [key for key in ("input_ids", "labels", "decoder_input_ids") if key in batch]
    columns = []
    for key in keys:
        values = batch[key].flatten().tolist()
        is_target = key != "input_ids" and len(keys) == 3
        if "cu_seq_lens_q" in batch:
            bounds = batch["decoder_cu_seq_lens_q" if is_target else "cu_seq_lens_q"].tolist()
            ranges = list(pairwise(bounds))
            if not is_target:  # packed rows have padding between them
                ids = batch["input_ids"].flatten().tolist()
                ranges = [(start, stop) for start, stop in ranges if any(ids[start:stop])]
        else:
            lengths = batch["attention_mask"].sum(1).tolist()
            if is_target:
                lengths = [np.flatnonzero(row >= 0)[-1] + 1 for row in batch["labels"].numpy()]
            width = batch[key].shape[1]
            ranges = [(row * width, row * width + length) for row, length in enumerate(lengths)]
        columns.append([values[start:stop] for start, stop in ranges[:count]])
    return list(zip(*columns, strict=True))


def list_rows(batches):
    """Return `((source, index), rows)` for each sample, without fillers."""
    items = []
    for batch in batches:
        # Nothing predicts a causal model's first token.
        labels = batch["labels"][:, "decoder_input_ids" not in batch :]
        assert batch.is_filler or batch.num_tokens == (labels != -100).sum()
        sources = [0] * len(batch.indices)
        if getattr(batch, "sources", None) is not None:
            sources = batch.sources.tolist()
        if not batch.is_filler:
            keys = zip(sources, batch.indices.tolist(), strict=True)
            items += zip(keys, split_batch(batch), strict=True)
    return items


def read_rows(source, **options):
    dataset = ShardDataset(source, **{"layout": SEQ2SEQ, "max_tokens": 400, **options})
    return {index: rows for (_, index), rows in list_rows(dataset)}


@dataclass
class Case:
    source: object
    options: dict
    expected: dict  # by source and index

    def open_ranks(self, rank_count):
        return [
            ShardDataset(self.source, rank=rank, world_size=rank_count, **self.options)
            for rank in range(rank_count)
        ]

    def count_checked_samples(self, batches_by_rank):
        items = list_rows(batch for batches in batches_by_rank for batch in batches)
        assert items == [(key, self.expected[key]) for key, _ in items]
        return Counter(key for key, _ in items)


def make_case(directory, seed):
    rng = np.random.default_rng(seed)
    layout = LAYOUTS[seed % len(LAYOUTS)]
    max_length = 20 if getattr(layout, "pack", False) or rng.random() < 0.6 else None
    sources = {}
    expected = {}
    for source_index in range(1 + (rng.random() < 0.4)):
        sentences = make_sentences(rng, rng.choice([12, 90]), rng.choice([0, 0.1, 0.5]))
        path = directory / str(source_index)
        # Blocks may be shorter than the context, and the append starts a shard in mid-document.
        block_samples = int(rng.choice([2, 7]))
        write_samples(path, sentences[:5], block_samples=block_samples)
        write_samples(path, sentences[5:], block_samples=block_samples, mode="append")
        separator = [2, 3][: rng.integers(3)]
        context = Context(by="document", previous=int(rng.choice([1, 3, 6])), separator=separator)
        source = Source(path, context=context)
        if source_index and rng.random() < 0.5:
            source = Source(path)
            context = replace(context, previous=0)
        selected = set(range(len(sentences)))
        if rng.random() < 0.4:
            source = Source(source, where="score > 1")
            selected = {index for index in selected if sentences[index]["score"] > 1}
        tags = []
        if rng.random() < 0.5:
            tags = [TAG]
            source = Source(source, fields={"src": "tgt", "tgt": "src"}, tags={"src": TAG})
            sentences = [{**s, "src": s["tgt"], "tgt": s["src"]} for s in sentences]
        sources[str(source_index)] = source
        rows = build_rows(sentences, selected, context, layout, max_length, tags)
        expected |= {(source_index, index): row for index, row in rows.items()}
    options = {
        "layout": layout,
        "max_tokens": 3 * max_length if max_length else 300,
        "max_length": max_length,
        "seed": seed,
        "window_bytes": int(rng.choice([2000, 2**25])),
    }
    if rng.random() < 0.3:
        options["augment"] = lambda sample, _: sample
    return Case(Mix(sources) if len(sources) > 1 else source, options, expected), rng


@pytest.mark.parametrize("seed", range(18))
def test_each_sample_comes_once_with_its_context_also_after_resuming(tmp_path, seed):
    case, rng = make_case(tmp_path, seed)
    datasets = case.open_ranks(2)
    worker_count = int(rng.choice([0, 2]))
    epoch = [simulate_workers(dataset, worker_count) for dataset in datasets]
    assert {len(batches) for batches in epoch} == {len(datasets[0])}
    assert case.count_checked_samples(epoch) == Counter(case.expected.keys())
    assert all(b["labels"].numel() <= case.options["max_tokens"] for b in epoch[0] + epoch[1])
    if len(epoch[0]) == 1:
        return

    stop_step = int(rng.integers(1, len(epoch[0])))
    remaining = [batches[stop_step:] for batches in epoch]
    for rank_count in (2, 3):
        datasets = case.open_ranks(rank_count)
        for dataset in datasets:
            dataset.load_state_dict(epoch[0][stop_step - 1].state)
        resumed = [simulate_workers(dataset, worker_count) for dataset in datasets]
        assert case.count_checked_samples(resumed) == case.count_checked_samples(remaining)
        if rank_count == 2:
            assert list_indices(resumed[1]) == list_indices(remaining[1])


SENTENCES = make_sentences(np.random.default_rng(0), 80)
ALL = set(range(len(SENTENCES)))


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("documents"), SENTENCES, block_samples=9)


def list_sample_indices(source):
    return {sample.index for sample in ShardDataset(source)}


@pytest.mark.parametrize("by", [None, "document"])
def test_no_held_out_sentence_is_context_in_training(documents, by):
    training, held_out = Source(documents).split(0.3, by=by)
    expected = build_rows(SENTENCES, list_sample_indices(training), CONTEXT, SEQ2SEQ, None)
    context_training, context_held_out = Source(documents, context=CONTEXT).split(0.3, by=by)
    assert read_rows(context_training) == read_rows(Source(training, context=CONTEXT)) == expected
    if by is None:
        with pytest.raises(OptionError, match="Split with by='document'"):
            read_rows(context_held_out)
        return
    full_rows = build_rows(SENTENCES, ALL, CONTEXT, SEQ2SEQ, None)
    assert read_rows(context_held_out) == {i: full_rows[i] for i in list_sample_indices(held_out)}


@pytest.mark.parametrize("document", ["one", 7, "", float("nan")])
def test_context_stays_within_a_dataset_and_needs_a_document(tmp_path, document):
    paths = []
    for name, ids in (("a", [5, 6]), ("b", [7, 8])):
        samples = [{"src": [i], "tgt": [i], "document": document} for i in ids]
        paths.append(write_samples(tmp_path / name, samples))
    rows = read_rows(Source(paths, context=CONTEXT, fields={"document": None}))
    expected = [[5], [6], [7], [8]]
    if document in ("one", 7):
        expected = [[5], [5, 2, 6], [7], [7, 2, 8]]
    assert [rows[index][0] for index in range(4)] == expected


def test_too_long_drop_removes_context_before_it_drops(documents):
    expected = build_rows(SENTENCES, ALL, CONTEXT, SEQ2SEQ, 10)
    for index, sample in enumerate(SENTENCES):
        if max(len(sample["src"]), len(sample["tgt"])) > 10:
            del expected[index]
    source = Source(documents, context=CONTEXT)
    assert read_rows(source, max_length=10, too_long="drop") == expected


def test_random_access_and_a_pickled_copy_give_the_same_rows(documents):
    source = Source(documents, context=CONTEXT)
    for layout in (replace(SEQ2SEQ, keep=["score"]), Causal(separator=JOINING_IDS, keep=["score"])):
        expected = build_rows(SENTENCES, ALL, CONTEXT, layout, None)
        dataset = RandomAccessDataset(source, layout=layout)
        batch = dataset.collate([dataset[index] for index in range(len(dataset))])
        assert dict(enumerate(split_batch(batch))) == expected
        assert batch["score"].tolist() == [sample["score"] for sample in SENTENCES]
    copy = pickle.loads(pickle.dumps(ShardDataset(source, layout=layout, max_tokens=400)))
    assert {index: rows for (_, index), rows in list_rows(copy)} == expected


def test_a_stored_mask_applies_to_the_sample_and_not_to_its_context(tmp_path):
    masks = [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    samples = [
        {"input_ids": [5 + i, 8, 9], "loss_mask": mask, "document": 0}
        for i, mask in enumerate(masks)
    ]
    source = Source(write_samples(tmp_path, samples), context=CONTEXT)
    assert read_rows(source, layout="causal") == {
        0: ([5, 8, 9], [-100, 8, 9]),
        1: ([5, 8, 9, 2, 6, 8, 9], [-100] * 4 + [6, -100, -100]),
    }


def test_augmentation_changes_each_sentence_and_growth_removes_context(documents):
    def repeat_source(sample, _):
        assert sample["src"].tolist() == SENTENCES[sample.index]["src"]
        return {**sample, "src": sample["src"].repeat(2)}

    repeated = [{**s, "src": np.repeat(s["src"], 2).tolist()} for s in SENTENCES]
    rows = read_rows(Source(documents, context=CONTEXT), augment=repeat_source, max_length=20)
    assert rows == build_rows(repeated, ALL, CONTEXT, SEQ2SEQ, 20)


def test_special_tokens_enclose_the_context_and_text_separators_are_tokens(tmp_path):
    texts = [("Guten Morgen.", "Good morning."), ("Es regnet.", "It rains.")]
    file = tmp_path / "tokenizer.json"
    tokenizer = save_tiny_tokenizer(file, [*texts[0], *texts[1], "\n"], is_byte_level=True)
    samples = [{"src": source, "tgt": target, "document": "d"} for source, target in texts]
    path = write_samples(tmp_path / "pairs", samples, tokenizer=file)
    first, second = read_samples(path)
    source = Source(path, context=replace(CONTEXT, separator="<sep>"))
    source_ids, labels, _ = read_rows(source)[1]
    assert source_ids == [*first["src"][:-1], tokenizer.token_to_id("<sep>"), *second["src"]]
    assert labels == [-100] * len(first["tgt"]) + second["tgt"]
    dataset = ShardDataset(source, layout=SEQ2SEQ, batch_size=1, augment=SubwordSampling(dropout=1))
    [batch] = (batch for batch in dataset if batch.indices == 1)
    assert batch["input_ids"].shape[1] == len("Guten Morgen.Es regnet.") + 2
    assert dataset.decode(batch) == ["It rains."]
    for separator in ("<missing>", "Good morning"):
        with pytest.raises(OptionError, match="is not a token of"):
            read_rows(Source(path, context=replace(CONTEXT, separator=separator)))

    source = Source(path, context=replace(CONTEXT, separator="\n"))
    ids, labels = read_rows(source, layout=Causal(response="tgt"))[1]
    assert ids == [*first["tgt"][:-1], tokenizer.encode("\n").ids[0], *second["tgt"]]
    assert labels == [-100] * len(first["tgt"]) + second["tgt"]


def test_a_state_records_the_context_and_survives_an_append(documents, tmp_path):
    path = shutil.copytree(documents, tmp_path / "copy")
    add_fields(path, {"talk": np.arange(len(SENTENCES)) // 4})

    def open_dataset(context):
        return ShardDataset(Source(path, context=context), layout=SEQ2SEQ, max_tokens=200)

    first, *remaining = open_dataset(CONTEXT)
    changes = [{"previous": 3}, {"separator": 3}, {"by": "talk"}]
    for context in (None, *(replace(CONTEXT, **change) for change in changes)):
        with pytest.raises(StateError):
            open_dataset(context).load_state_dict(first.state)
    write_samples(path, SENTENCES, mode="append")
    resumed = open_dataset(CONTEXT)
    resumed.load_state_dict(first.state)
    assert list_rows(resumed) == list_rows(remaining)


def test_documents_that_are_out_of_order_raise(tmp_path):
    one_document = [{**sample, "document": "d"} for sample in SENTENCES]
    path = write_samples(tmp_path / "shuffled", one_document, shuffle=True)
    with pytest.raises(OptionError, match="was shuffled"):
        read_rows(Source(path, context=CONTEXT))
    path = write_samples(tmp_path / "interleaved", SENTENCES[::2] + SENTENCES[1::2])
    with pytest.raises(OptionError, match="to be consecutive"):
        read_rows(Source(path, context=CONTEXT))


@pytest.mark.parametrize(
    ("context", "options", "message"),
    [
        (CONTEXT, {"layout": "seq2seq"}, "decoder_start_id"),
        (CONTEXT, {"layout": "pair"}, "got Pair"),
        (CONTEXT, {"layout": "prompt"}, "got Prompt"),
        (CONTEXT, {"max_tokens": None}, "got single samples"),
        (CONTEXT, {"layout": "causal", "max_length": 9, "too_long": "split"}, "divide samples"),
        (CONTEXT, {"augment": SpanCorruption(sentinels=[3])}, "without a context"),
        (replace(CONTEXT, by="src"), {}, "as a number or a string"),
        (replace(CONTEXT, separator="<sep>"), {}, "Give the separator as ids"),
    ],
)
def test_unsupported_options_raise(documents, context, options, message):
    with pytest.raises(OptionError, match=message):
        read_rows(Source(documents, context=context), **options)


def test_other_readers_of_a_source_do_not_ignore_its_context(documents, tmp_path):
    source = Source(documents, context=CONTEXT)
    with pytest.raises(OptionError, match="cannot be written or exported"):
        export(source, tmp_path / "out.jsonl")
    with pytest.raises(OptionError, match="with a context"):
        compute_fields(ShardDataset(source, layout=SEQ2SEQ, batch_size=4), dict)
    with pytest.raises(OptionError, match="Two nested Sources"):
        read_rows(Source(source, context=CONTEXT))
    with pytest.raises(OptionError, match="not its shards"):
        read_rows(Source(sorted(documents.glob("shard-*")), context=CONTEXT))
