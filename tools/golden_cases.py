"""The datasets and streams whose states `tools.golden_states` saves.

Saved states refer to a case by its name, so add cases and never change one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardstream import (
    BiEncoder,
    Causal,
    Corpus,
    Fields,
    Filters,
    Mix,
    Pair,
    Preference,
    Seq2Seq,
    ShardDataset,
    Source,
    SpanCorruption,
    Stream,
    SubwordSampling,
    Tokenization,
    Vocabulary,
)

DATA_DIRECTORY = Path(__file__).parent.parent / "tests/golden/v2/state_data"
PAIRS = DATA_DIRECTORY / "pairs"
MORE_PAIRS = DATA_DIRECTORY / "more_pairs"
APPENDED = DATA_DIRECTORY / "appended"
TRIPLETS = DATA_DIRECTORY / "triplets"
PREFERENCES = DATA_DIRECTORY / "preferences"
CHATS = DATA_DIRECTORY / "chats"
KTO = DATA_DIRECTORY / "kto"
MASKED_PAIRS = DATA_DIRECTORY / "masked_pairs"
TEXT = DATA_DIRECTORY / "text"
FILES = DATA_DIRECTORY / "files"


@dataclass(frozen=True)
class Case:
    """`open` takes `rank` and `world_size`.

    `history` has the (ranks, workers, steps) before the state is saved, and `rank_count` the
    ranks that then finish the epoch.
    """

    open: Callable[..., Any]
    history: tuple[tuple[int, int, int], ...] = ((1, 0, 2),)
    rank_count: int = 1


def _make_dataset(source: Any, **options: Any) -> Callable[..., ShardDataset]:
    return partial(ShardDataset, source, **{"seed": 5, "window_bytes": 2500, **options})


def _drop_first_token(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {**sample, "src": sample["src"][int(rng.integers(2)) :]}


def _repeat_target(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return {**sample, "tgt": np.tile(sample["tgt"], int(rng.integers(1, 3)))}


def _has_long_source(sample: dict[str, Any]) -> bool:
    return len(sample["src"]) > 2


def _list_layouts() -> dict[str, tuple[Path, dict[str, Any]]]:
    """Return the data and the options of each layout, for datasets and for `Stream.bucket`."""
    tokens = {"max_tokens": 64}
    rows = {"batch_size": 4}
    limited = {"max_tokens": 64, "max_length": 8}
    packed = {"batch_size": 2, "max_length": 24}
    layouts = {
        "seq2seq": (PAIRS, "seq2seq", tokens),
        "seq2seq, rows": (PAIRS, "seq2seq", rows),
        "seq2seq, both limits": (PAIRS, "seq2seq", {**tokens, "batch_size": 6}),
        "seq2seq, unshuffled": (PAIRS, "seq2seq", {**tokens, "shuffle": False}),
        "seq2seq, truncated": (PAIRS, "seq2seq", limited),
        "seq2seq, dropped": (PAIRS, "seq2seq", {**limited, "too_long": "drop"}),
        "seq2seq, side limits": (PAIRS, Seq2Seq(max_source_length=5, max_target_length=7), tokens),
        "seq2seq, shapes": (PAIRS, Seq2Seq(shapes=(8, 16), padding_side="left"), tokens),
        "seq2seq, multiples": (PAIRS, Seq2Seq(pad_to_multiple_of=4, rows_multiple_of=2), tokens),
        "seq2seq, fixed width": (PAIRS, Seq2Seq(padding="max_length"), limited),
        "seq2seq, keywords": (
            PAIRS,
            Seq2Seq("tgt", "src", decoder_start_id=2, lengths=True, keep=["score"]),
            tokens,
        ),
        "seq2seq, source only": (PAIRS, Seq2Seq(target=None), tokens),
        "seq2seq, loss_mask": (MASKED_PAIRS, "seq2seq", tokens),
        "seq2seq, loss_mask, truncated": (MASKED_PAIRS, "seq2seq", limited),
        "seq2seq, masked labels": (MASKED_PAIRS, Seq2Seq(decoder_start_id=2), limited),
        "pair": (PAIRS, "pair", tokens),
        "pair, text": (TEXT, "pair", {"max_tokens": 160}),
        "pair, keywords": (
            PAIRS,
            Pair(label="score", truncation="only_second", token_type_ids=True, length=True),
            {"max_tokens": 64, "max_length": 18},
        ),
        "pair, one text": (PAIRS, Pair(second=None, special_tokens_mask=True), rows),
        "bi_encoder": (TRIPLETS, "bi_encoder", rows),
        "bi_encoder, tokens": (TRIPLETS, "bi_encoder", tokens),
        "bi_encoder, unshuffled": (TRIPLETS, "bi_encoder", {**tokens, "shuffle": False}),
        "bi_encoder, stored order": (TRIPLETS, "bi_encoder", {**rows, "shuffle": False}),
        "bi_encoder, duplicates": (TRIPLETS, BiEncoder(negatives=[], no_duplicates=False), rows),
        "bi_encoder, shapes": (TRIPLETS, BiEncoder(shapes=(8, 16)), tokens),
        "bi_encoder, labels": (PAIRS, BiEncoder(label="score"), rows),
        "causal": (PAIRS, "causal", tokens),
        "causal, keywords": (PAIRS, Causal("tgt", "src", separator=(7,), keep=("score",)), tokens),
        "causal, truncated": (PAIRS, "causal", limited),
        "causal, chats": (CHATS, "causal", limited),
        "causal, kto": (KTO, "causal", tokens),
        "causal, kto labels": (KTO, Causal(keep=["label"]), tokens),
        "packed": (PAIRS, "packed", packed),
        "packed, chats": (CHATS, "packed", {"max_tokens": 48, "max_length": 24}),
        "packed, kto": (KTO, "packed", packed),
        "preference": (PREFERENCES, "preference", {"max_tokens": 160}),
        "preference, truncated": (PREFERENCES, "preference", {**rows, "max_length": 12}),
        "preference, keywords": (
            PREFERENCES,
            Preference(max_prompt_length=4, keep=["score"], padding_side="left"),
            {"max_tokens": 96, "max_length": 14},
        ),
        "fields": (PAIRS, "fields", tokens),
        "fields, keywords": (PAIRS, Fields("tgt", only=["src", "tgt"]), rows),
    }
    return {
        name: (path, {"layout": layout, **options})
        for name, (path, layout, options) in layouts.items()
    }


def _list_sources() -> dict[str, Any]:
    swap = {"src": "tgt", "tgt": "src"}
    filtered = Source(PAIRS, where="score > 0.3")
    both = [PAIRS, MORE_PAIRS]
    sources: dict[str, Any] = {
        "list": both,
        "where": filtered,
        "indices": Source(PAIRS, indices=range(3, 90, 2)),
        "swap": Source(PAIRS, fields=swap),
        "swap of text": Source(TEXT, fields=swap),
        "tags": Source(PAIRS, tags={"src": [9, 8], "tgt": 7}),
        "text tags": Source(TEXT, tags={"src": "ab"}),
        "both directions": [Source(PAIRS, tags={"src": 9}), Source(PAIRS, fields=swap)],
    }
    split_sources = {
        "dataset": Source(PAIRS),
        "appended dataset": Source(APPENDED),
        "where": filtered,
        "indices": sources["indices"],
        "list": Source(both),
        "reversed list": Source(both[::-1]),
        "list with where": Source(both, where="label == 1"),
        "tagged swap": Source(PAIRS, fields=swap, tags={"src": 9}),
        "both directions": Source(sources["both directions"]),
        "split": Source(PAIRS).split(10, seed=1)[0],
    }
    for name, source in split_sources.items():
        for kind, size in (("fraction", 0.4), ("count", 20)):
            training, held_out = source.split(size, seed=3)
            sources[f"{kind} split of {name}, training"] = training
            sources[f"{kind} split of {name}, held out"] = held_out
    sources["where of split"] = Source(Source(PAIRS).split(20)[0], where="score > 0.3")
    return sources


def _list_mixes() -> dict[str, Mix]:
    both = {"a": PAIRS, "b": MORE_PAIRS}
    weighted = Mix(both, weights={"a": 1, "b": 3}, tags={"b": {"src": 9}})
    training = Source(APPENDED, where="score > 0.2").split(0.25)[0]
    return {
        "mix": weighted,
        "mix by tokens": Mix(both, temperature=3, by="tokens", epoch_samples=90),
        "nested mix": Mix({"inner": weighted, "c": training}, weights={"inner": 2, "c": 1}),
        "scheduled mix": Mix(both, schedule={1: {"a": 1, "b": 5}, 2: 2.0}),
        "mix of one source per batch": Mix(both, one_source_per_batch=True),
    }


def _list_dataset_cases() -> dict[str, Case]:
    cases = {}
    for name, (path, options) in _list_layouts().items():
        cases[name] = Case(_make_dataset(path, **options))
    for name, source in _list_sources().items():
        cases[name] = Case(_make_dataset(source, batch_size=3))
    for name, mix in _list_mixes().items():
        cases[name] = Case(_make_dataset(mix, max_tokens=64))
        cases[f"{name}, packed"] = Case(
            _make_dataset(mix, layout="packed", max_length=24, batch_size=2)
        )
        cases[f"{name}, bi_encoder"] = Case(_make_dataset(mix, layout="bi_encoder", batch_size=4))
    spans = SpanCorruption(sentinels=range(90, 99))
    mix = _list_mixes()["mix"]
    split = {"max_length": 6, "too_long": "split"}
    others = {
        "samples": _make_dataset(PAIRS),
        "unshuffled mix": _make_dataset(mix, max_tokens=64, shuffle=False),
        "packed mix of chats and pairs": _make_dataset(
            Mix({"chats": CHATS, "pairs": PAIRS}), layout="packed", max_length=24, batch_size=2
        ),
        "no buckets": _make_dataset(PAIRS, max_tokens=64, bucket=False),
        "bi_encoder, no buckets": _make_dataset(
            TRIPLETS, layout="bi_encoder", max_tokens=64, bucket=False
        ),
        "bi_encoder, buckets": _make_dataset(
            TRIPLETS, layout="bi_encoder", batch_size=4, bucket=True
        ),
        "causal, split": _make_dataset(CHATS, layout="causal", max_tokens=48, **split),
        "packed, split": _make_dataset(CHATS, layout="packed", batch_size=4, **split),
        "span corruption": _make_dataset(PAIRS, max_tokens=64, augment=spans),
        "subword sampling": _make_dataset(TEXT, max_tokens=160, augment=SubwordSampling()),
        "subword sampling, truncated": _make_dataset(
            TEXT, max_tokens=80, max_length=16, augment=SubwordSampling()
        ),
        "shrinking function": _make_dataset(PAIRS, batch_size=4, augment=_drop_first_token),
        "growing function": _make_dataset(PAIRS, max_tokens=64, augment=_repeat_target),
        "augmented mix": _make_dataset(mix, max_tokens=64, augment={"b": spans}),
        "large max_length": _make_dataset(PAIRS, max_tokens=64, max_length=2**30),
    }
    return cases | {name: Case(open_dataset) for name, open_dataset in others.items()}


def _list_topology_cases() -> dict[str, Case]:
    rows = {"batch_size": 2, "drop_last": True}
    contrastive = {"layout": "bi_encoder", **rows}
    mix = _list_mixes()["mix"]
    datasets = {
        "tokens": _make_dataset(PAIRS, max_tokens=32),
        "step_multiple": _make_dataset(PAIRS, max_tokens=32, step_multiple=2),
        "balance": _make_dataset(PAIRS, max_tokens=32, balance=True),
        "global_batches": _make_dataset(PAIRS, max_tokens=32, global_batches=4),
        "global_batches, drop_last": _make_dataset(PAIRS, global_batches=5, **rows),
        "global_batches, mix": _make_dataset(mix, max_tokens=32, global_batches=4),
        "drop_last": _make_dataset(PAIRS, **rows),
        "drop_last, step_multiple": _make_dataset(PAIRS, step_multiple=2, **rows),
        "drop_last, balance": _make_dataset(PAIRS, balance=True, **rows),
        "drop_last, mix": _make_dataset(mix, **rows),
        "drop_last, samples": _make_dataset(PAIRS, drop_last=True),
        "bi_encoder": _make_dataset(TRIPLETS, layout="bi_encoder", max_tokens=32),
        "bi_encoder, drop_last": _make_dataset(TRIPLETS, **contrastive),
        "bi_encoder, global_batches": _make_dataset(TRIPLETS, global_batches=2, **contrastive),
    }
    history = ((5, 0, 1), (2, 2, 3), (4, 0, 1))
    return {
        f"ranks: {name}": Case(open_dataset, history, 3) for name, open_dataset in datasets.items()
    }


def _open_bucketed(path: Path, options: dict[str, Any], **ranks: int) -> Stream:
    return Stream(ShardDataset(path, seed=5, **ranks)).bucket(window_bytes=2500, **options)


def _open_corpus(kind: str, **ranks: int) -> Stream:
    model = FILES / "tokenizer.model"
    records = Corpus.records(sorted(FILES.glob("*.jsonl")))
    parallel = Corpus.parallel(src=FILES / "train.de", tgt=FILES / "train.en")
    filters = Filters(min_length=2, max_ratio=3.0, copies=True, keep=_has_long_source)
    variants: dict[str, tuple[Corpus, dict[str, Any]]] = {
        "records": (records, {"tokenizer": model}),
        "parallel": (parallel, {"tokenizer": model, "pad_id": 0}),
        "filters": (records, {"tokenizer": model, "filters": filters, "separator": " "}),
        "prefix": (
            parallel,
            {"tokenizer": {"src": Tokenization(model, prefix="ab"), "tgt": model}},
        ),
        "vocabulary": (parallel, {"tokenizer": Vocabulary.load(FILES / "vocabulary.json")}),
    }
    corpus, options = variants[kind]
    stream = Stream.from_corpus(corpus, seed=5, **options, **ranks)
    return stream.shuffle(9).bucket(160, window_bytes=2500)


def _read_tar_sample(sample: dict[str, Any]) -> dict[str, Any]:
    return {"src": sample["json"]["src"], "tgt": sample["json"]["tgt"]}


def _open_tars(**ranks: int) -> Stream:
    stream = Stream.from_webdataset(str(FILES / "shard-{0..1}.tar.gz"), seed=5, **ranks)
    return stream.shuffle(9).map(_read_tar_sample).bucket(64, window_bytes=2500)


def _open_stages(**ranks: int) -> Stream:
    stream = Stream(range(90), seed=5, **ranks).filter(bool).shuffle(7)
    return stream.sort(5, reverse=True).batch(4)


def _list_stream_cases() -> dict[str, Case]:
    cases = {}
    for name, (path, options) in _list_layouts().items():
        cases[f"stream: {name}"] = Case(partial(_open_bucketed, path, options))
    split = Source([PAIRS, MORE_PAIRS], where="score > 0.3", tags={"src": 9}).split(20)[0]
    open_split = _make_dataset(split, max_tokens=64)
    open_triplets = _make_dataset(TRIPLETS, layout="bi_encoder", batch_size=4)
    streams: dict[str, Callable[..., Stream]] = {
        "split": lambda **ranks: Stream(open_split(**ranks)).shuffle(3),
        "bi_encoder batches": lambda **ranks: Stream(open_triplets(**ranks)),
        "webdataset": _open_tars,
        "stages": _open_stages,
        "endless stages": lambda **ranks: _open_stages(**ranks).endless(15),
        "endless webdataset": lambda **ranks: _open_tars(**ranks).endless(9),
        "endless corpus": lambda **ranks: _open_corpus("records", **ranks).endless(9),
    }
    for kind in ("records", "parallel", "filters", "prefix", "vocabulary"):
        streams[f"corpus, {kind}"] = partial(_open_corpus, kind)
    for name, open_stream in streams.items():
        cases[f"stream: {name}"] = Case(open_stream)
    for name in ("endless webdataset", "endless corpus", "endless stages"):
        cases[f"stream on ranks: {name}"] = Case(streams[name], ((2, 0, 2),), 2)
    return cases


def is_retired(name: str) -> bool:
    """Return whether only an old state's epoch can be read in this way, and no new one."""
    return "seq2seq, loss_mask" in name


def list_cases() -> dict[str, Case]:
    return _list_dataset_cases() | _list_topology_cases() | _list_stream_cases()
