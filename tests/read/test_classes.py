"""A class id means the same class in all the data of a run, or reading raises."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from shardstream import (
    Corpus,
    Filters,
    Mix,
    OptionError,
    Pair,
    RandomAccessDataset,
    ShardDataset,
    Source,
    StateError,
    check_labels,
)
from tests.support import write_corpus

CLASSES = ["low", "medium", "high"]


def make_column(values, classes):
    ids = [classes.index(value) for value in values]
    return pa.DictionaryArray.from_arrays(pa.array(ids, pa.int32()), classes, ordered=True)


def write_classes(path, values, classes, field="label", **options):
    tokens = [[index + 1, 5] for index in range(len(values))]
    table = pa.table({"src": tokens, "tgt": tokens, field: make_column(values, classes)})
    return write_corpus(path, table, block_samples=4, **options)


def read_names(source, **options):
    dataset = ShardDataset(source, batch_size=5, shuffle=False, **{"layout": "pair", **options})
    return [dataset.labels[i] for batch in dataset for i in batch["labels"].tolist()]


def test_validation_set_that_lacks_a_class_gets_the_training_ids(tmp_path):
    def write_records(name, values, **options):
        records = [{"src": [1], "tgt": [2], "label": value} for value in values]
        return write_corpus(tmp_path / name, Corpus.records(records, label="label", **options))

    training = RandomAccessDataset(write_records("train", ["b", "a", "c"]))
    path = write_records("valid", ["c", "a"])
    with pytest.raises(OptionError, match=r"class 1 is 'c'.*Source\(url, labels=train.labels\)"):
        check_labels(RandomAccessDataset(path).labels, training.labels)
    rewritten = write_records("rewritten", ["c", "a"], labels=training.labels)
    for source in (Source(path, labels=training.labels), rewritten):
        validation = pickle.loads(pickle.dumps(RandomAccessDataset(source)))
        check_labels(validation.labels, training.labels)
        assert [sample["label"] for sample in validation] == [2, 0]


def test_check_labels_compares_the_class_of_each_id():
    check_labels(("a", "b"), {1: "b", 0: "a", 2: "c"})
    check_labels((), ["a", "b"])
    for expected in (["b", "a"], ["a"], [], {0: "a", 2: "b"}):
        with pytest.raises(OptionError, match="expected"):
            check_labels(("a", "b"), expected)


@pytest.mark.parametrize("seed", range(6))
def test_renumbering_keeps_the_class_of_every_sample(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = list("abcde")
    sources = []
    expected = []
    for name in "xy":
        classes = rng.permutation(names)[: rng.integers(2, 6)].tolist()
        values = [*classes, *rng.choice(classes, 9).tolist()]
        path = write_classes(tmp_path / name, values, classes, field="topic")
        renumbered = Source(path, labels={"topic": rng.permutation(names)})
        sources.append(Source(renumbered, fields={"label": "topic"}))
        expected += values
    source = Source(sources, labels=names)
    assert read_names(source) == expected
    assert read_names(Source(source, where="label > 1")) == [v for v in expected if v > "b"]


def test_labels_are_those_of_the_field_that_the_layout_reads(tmp_path):
    path = write_classes(tmp_path, ["high", "low"], CLASSES, field="topic")
    assert read_names(path, layout=Pair(label="topic")) == ["high", "low"]


def test_state_does_not_load_under_other_class_ids(tmp_path):
    path = write_classes(tmp_path, CLASSES * 3, CLASSES)
    state = next(iter(ShardDataset(path, layout="pair", batch_size=2))).state
    ShardDataset(Source(path, labels=CLASSES), layout="pair", batch_size=2).load_state_dict(state)
    renumbered = ShardDataset(Source(path, labels=CLASSES[::-1]), layout="pair", batch_size=2)
    with pytest.raises(StateError):
        renumbered.load_state_dict(state)


def test_datasets_with_different_classes_raise_and_name_the_remedy(tmp_path):
    first = write_classes(tmp_path / "a", CLASSES, CLASSES)
    second = write_classes(tmp_path / "b", ["high", "low"], ["high", "low"])
    readers = [
        lambda: RandomAccessDataset([first, second]),
        lambda: ShardDataset(Mix({"a": first, "b": second}), layout="pair", batch_size=2),
        lambda: list(ShardDataset(Source([first, second], where="label == 0"), batch_size=2)),
    ]
    for open_reader in readers:
        with pytest.raises(OptionError, match=r"labels=\['low', 'medium', 'high'\]"):
            open_reader()
    by_name = Source([first, second], where='label != "medium"', labels=["low", "high"])
    assert read_names(by_name) == ["low", "high", "high", "low"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["low", "high"]}, "samples of the class 'medium'"),
        ({"labels": ()}, "samples of the class 'low'"),
        ({"labels": {"src": CLASSES}}, "has no classes"),
        ({"labels": {"topic": CLASSES}}, "has no classes"),
        ({"labels": "train/"}, "must list distinct classes"),
        ({"labels": set(CLASSES)}, "must list distinct classes"),
        ({"labels": ["low", "low"]}, "must list distinct classes"),
        ({"where": "grade > 1"}, "'grade': COLUMN"),
    ],
)
def test_invalid_option_raises(tmp_path, options, message):
    path = write_classes(tmp_path, CLASSES, CLASSES)
    with pytest.raises(OptionError, match=message):
        RandomAccessDataset(Source(path, **options))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ('level >= "medium"', "not in alphabetical order"),
        ("sign == 1", "the name or the id"),
        ("level == guess", "those of 'guess'"),
        ('level in ("medium", "high")', [2, 3]),
        ("level >= 1", [2, 3]),
        ('sign == "1"', [3]),
        ('guess >= "low"', [1, 2]),
    ],
)
def test_condition_on_classes_is_unambiguous_or_raises(tmp_path, where, expected):
    signs = ["-1", "0", "1"]
    table = pa.table(
        {
            "src": [[1], [2], [3]],
            "level": make_column(CLASSES, CLASSES),
            "guess": make_column(CLASSES, sorted(CLASSES)),
            "sign": make_column(signs, signs),
        }
    )
    for make_source in (
        lambda: Source(write_corpus(tmp_path / "all", table), where=where),
        lambda: write_corpus(tmp_path / "filtered", table, filters=Filters(where=where)),
    ):
        if isinstance(expected, str):
            with pytest.raises(OptionError, match=expected):
                RandomAccessDataset(make_source())
        else:
            assert [sample["src"][0] for sample in RandomAccessDataset(make_source())] == expected
