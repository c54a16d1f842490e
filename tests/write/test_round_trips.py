"""Ids keep their special tokens, once each and in position, between all interfaces."""

import json
import tarfile
from compression import zstd

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from shardstream import (
    Causal,
    Corpus,
    ShardDataset,
    Source,
    Tokenization,
    Vocabulary,
    Writer,
    unpack_blocks,
)
from shardstream.errors import InputError, OptionError
from tests.processes import run_command
from tests.support import read_samples, unpad_batch, write_corpus, write_samples

WORDS = ["eins", "zwei", "drei", "vier", "one", "two", "three", "four"]
TASK = "translate to English: "
SWAP = {"src": "tgt", "tgt": "src"}
PAIRS = [
    {
        "src": " ".join(WORDS[(n + i) % 4] for i in range(1 + n % 7)),
        "tgt": " ".join(WORDS[4 + (n + i) % 4] for i in range(1 + n * 3 % 8)),
    }
    for n in range(12)
]
TEMPLATES = {
    "t5": (["<pad>", "</s>", "<unk>"], "$A </s>", "$A </s> $B </s>"),
    "bert": (["[PAD]", "[UNK]", "[CLS]", "[SEP]"], "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
}


def make_tokenizer(style):
    if style == "gpt2":
        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        tokenizer = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|endoftext|>", "<2de>"])
        return tokenizer
    special, single, pair = TEMPLATES[style]
    tokens = [*special, "<2de>", *WORDS, "translate", "to", "English:", "German:"]
    unknown = next(token for token in special if "unk" in token.lower())
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.WordLevel(vocabulary, unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([*special, "<2de>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[(t, vocabulary[t]) for t in special]
    )
    return tokenizer


class Style:
    def __init__(self, name, directory):
        self.name = name
        self.library = make_tokenizer(name)
        self.file = directory / f"{name}.json"
        self.library.save(str(self.file))

    def encode(self, text):
        ids = self.library.encode(text).ids
        return [*ids, 256] if self.name == "gpt2" else ids


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizers")
    return {name: Style(name, directory) for name in ("t5", "bert", "gpt2")}


def read_batches(source, **options):
    dataset = ShardDataset(source, batch_size=5, shuffle=False, **options)
    return [{key: value.tolist() for key, value in batch.items()} for batch in dataset]


def read_all_variants(path, has_prefix):
    prefixes = {"src": "translate to German: "} if has_prefix else None
    sources = [
        path,
        Source(path, tags={"src": "<2de>", "tgt": "<2de>"}),
        Source(path, fields=SWAP, prefixes=prefixes),
    ]
    causal = Causal(separator=())
    return [
        read_batches(source, layout=layout, max_length=max_length)
        for source in sources
        for layout, max_length in (("seq2seq", 30), ("seq2seq", 7), ("pair", 31), (causal, 70))
        if max_length > 7 or not has_prefix
    ]


def read_blocks(path):
    [shard] = path.glob("*.tar.zst")
    with zstd.open(shard) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        members = [(member.name, archive.extractfile(member).read()) for member in archive]
    records = [{"__key__": name, "mp": data} for name, data in members if name.endswith(".mp")]
    samples = unpack_blocks(path)(record for record in records if record["__key__"][0] != "_")
    return [{name: sample[name] for name in SWAP} for sample in samples]


@pytest.mark.parametrize("prefix", ["", TASK])
@pytest.mark.parametrize("name", ["t5", "bert", "gpt2"])
def test_every_round_trip_gives_the_same_batches(styles, tmp_path, name, prefix):
    style = styles[name]
    tokenizer = Tokenization(style.file, prefix=prefix)
    original = write_samples(tmp_path / "original", PAIRS, tokenizer=tokenizer)
    expected_samples = [
        {"src": style.encode(prefix + pair["src"]), "tgt": style.encode(pair["tgt"])}
        for pair in PAIRS
    ]
    assert read_samples(original) == expected_samples
    shown = run_command("head", original, "--ids", "--json", "-n", 99).splitlines()
    assert list(map(json.loads, shown)) == expected_samples

    flags = ["--tokenizer", style.file, "--prefix", prefix, "--processes=1"]
    copies = []
    for kind, export_flags in (("ids", []), ("text", ["--decode"])):
        for suffix in ("jsonl", "parquet", "tar", "txt"):
            stem = tmp_path / kind
            run_command("export", original, f"{stem}.{suffix}", *export_flags)
            inputs = ["--input", f"{stem}.{suffix}"]
            if suffix == "txt":
                inputs = ["--src", f"{stem}.src.txt", "--tgt", f"{stem}.tgt.txt"]
                inputs += ["--ids"] if kind == "ids" else []
            copies.append(tmp_path / f"{kind}-{suffix}")
            run_command("write", copies[-1], *inputs, *flags)
    samples = ShardDataset(original, shuffle=False)
    copies += [
        write_corpus(tmp_path / "dataset", samples),
        write_corpus(tmp_path / "dataset-tokenizer", samples, tokenizer=tokenizer),
        write_corpus(tmp_path / "corpus", Corpus.records(original)),
        write_corpus(tmp_path / "tables", list(Corpus.records(original)), tokenizer=tokenizer),
        write_corpus(tmp_path / "blocks", read_blocks(original), tokenizer=tokenizer),
    ]
    expected = read_all_variants(original, bool(prefix))
    for copy in copies:
        assert read_all_variants(copy, bool(prefix)) == expected, copy.name


@pytest.mark.parametrize("name", ["t5", "bert"])
def test_a_swap_needs_a_new_prefix(styles, tmp_path, name):
    style = styles[name]
    path = write_samples(tmp_path / "a", PAIRS, tokenizer=Tokenization(style.file, prefix=TASK))
    with pytest.raises(OptionError, match=r"translate to English.*prefixes="):
        read_samples(Source(path, fields=SWAP, tags={"src": "<2de>"}))
    with pytest.raises(OptionError, match="prefixes="):
        write_corpus(tmp_path / "b", Corpus.records(path, SWAP))
    for prefix in ("", "translate to German: "):
        source = Source(path, fields=SWAP, prefixes={"src": prefix}, tags={"src": "<2de>"})
        expected = [
            {"src": style.encode(f"{prefix}<2de> {pair['tgt']}"), "tgt": style.encode(pair["src"])}
            for pair in PAIRS
        ]
        assert read_samples(source) == expected
        copy = write_corpus(tmp_path / f"c{len(prefix)}", ShardDataset(source, shuffle=False))
        assert read_samples(copy) == expected


def test_ids_that_hold_a_prefix_or_bos_are_not_swapped_or_tagged(styles, tmp_path):
    style = styles["bert"]
    samples = [{"src": style.encode(TASK + p["src"]), "tgt": style.encode(p["tgt"])} for p in PAIRS]
    without_tokenizer = write_samples(tmp_path / "bare", samples)
    kept = write_samples(tmp_path / "kept", samples, tokenizer=style.file, padding="keep")
    no_prefix = write_samples(tmp_path / "no-prefix", samples, tokenizer=style.file)
    for path in (without_tokenizer, kept, no_prefix):
        assert read_samples(path) == samples
        with pytest.raises(OptionError, match="into the labels"):
            read_samples(Source(path, fields=SWAP))
    for path in (without_tokenizer, kept):
        with pytest.raises(OptionError, match="a tag would precede"):
            read_samples(Source(path, tags={"src": 4}))


def test_ids_that_lack_their_special_tokens_raise(styles, tmp_path):
    file = styles["t5"].file
    samples = [{"src": [5, 1], "tgt": [8, 1]}, {"src": [5, 6], "tgt": [8, 1]}]
    with pytest.raises(InputError, match=r"end with \[1\].*\[5, 6\]"):
        write_samples(tmp_path / "a", samples, tokenizer=file)
    with pytest.raises(InputError, match="must start with"):
        write_samples(tmp_path / "b", samples[:1], tokenizer=Tokenization(file, prefix=TASK))
    assert (
        read_samples(write_samples(tmp_path / "c", samples, tokenizer=file, padding="keep"))
        == samples
    )
    assert (
        read_samples(write_samples(tmp_path / "d", samples[::-1], tokenizer=file)) == samples[::-1]
    )


@pytest.mark.parametrize("first", [{"src": "eins", "tgt": "one"}, {"src": [4], "tgt": [8]}])
def test_appended_ids_get_no_second_eos(styles, tmp_path, first):
    sample = {"src": [5, 1], "tgt": [9, 1]}
    write_samples(tmp_path, [first], tokenizer=styles["t5"].file)
    write_samples(tmp_path, [sample], tokenizer=styles["t5"].file, mode="append")
    assert read_samples(tmp_path)[1] == sample


T5_ROWS = [[0, 8, 1, 0, 0], [0, 8, 9, 1, 0], [0, 9, 9, 9, 9], [0, 9, 1, 0, 0]]
T5_LABELS = [[8, 1], [8, 9, 1], [9, 9, 9, 9], [9, 1]]


@pytest.mark.parametrize(
    ("name", "options", "rows", "expected"),
    [
        ("t5", {}, T5_ROWS, T5_LABELS),
        (None, {"pad_id": 0, "eos_id": 1}, T5_ROWS, T5_LABELS),
        # BART's decoder starts with EOS.
        ("bert", {}, [[3, 2, 8, 3, 0], [3, 2, 8, 9, 3]], [[2, 8, 3], [2, 8, 9, 3]]),
        ("gpt2", {}, [[8, 9, 256], [8, 256, 256], [7, 8, 9]], [[8, 9, 256], [8, 256], [7, 8, 9]]),
    ],
)
def test_generated_rows_lose_their_padding(styles, tmp_path, name, options, rows, expected):
    options = {**options, "tokenizer": name and styles[name].file}
    source = "eins" if name else [4, 1]
    samples = [{"src": source, "tgt": np.array(row)} for row in rows]
    by_sample = write_samples(tmp_path / "samples", samples, **options)
    by_table = write_corpus(tmp_path / "table", [pa.Table.from_pylist(samples)], **options)
    for path in (by_sample, by_table):
        [batch] = ShardDataset(path, batch_size=9, shuffle=False, bucket=False)
        assert [sample["tgt"] for sample in unpad_batch(batch)] == expected


def test_generated_rows_raise_if_the_special_ids_are_unknown(tmp_path):
    samples = [{"src": [4, 1], "tgt": row} for row in T5_ROWS]
    with pytest.raises(InputError, match="pad_id=0 and eos_id=1"):
        write_samples(tmp_path / "a", samples)
    assert read_samples(write_samples(tmp_path / "b", samples, padding="keep")) == samples


def test_negatives_get_the_prefix_of_the_target(styles, tmp_path):
    style = styles["bert"]
    record = {"src": "eins", "tgt": "one", "negative": "two"}
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    flags = ["--tokenizer", style.file, "--prefix", "tgt=to ", "--processes=1"]
    run_command("write", tmp_path / "a", "--input", file, *flags)
    by_field = {"src": style.file, "tgt": Tokenization(style.file, prefix="to ")}
    write_samples(tmp_path / "b", [record], tokenizer=by_field)
    texts = {"src": "eins", "tgt": "to one", "negative": "to two"}
    expected = [{name: style.encode(text) for name, text in texts.items()}]
    assert read_samples(tmp_path / "a") == read_samples(tmp_path / "b") == expected


@pytest.mark.parametrize("kind", ["bpe", "unigram", "words"])
def test_a_reserved_tag_is_one_token_and_unknown_ids_decode(tmp_path, kind):
    (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    run_command("vocab", tmp_path / "v", "--input", file, "--kind", kind, "--reserve", "<2de>")
    plain = write_samples(tmp_path / "a", PAIRS, tokenizer=tmp_path / "v")
    prefixed = write_samples(
        tmp_path / "b", PAIRS, tokenizer=Tokenization(tmp_path / "v", prefix="<2de> ")
    )
    tag_id = Vocabulary.load(tmp_path / "v")["tokens"].id("<2de>") if kind == "words" else 4
    expected = [{**sample, "src": [tag_id, *sample["src"]]} for sample in read_samples(plain)]
    assert read_samples(Source(plain, tags={"src": "<2de>"})) == read_samples(prefixed) == expected
    decode = ShardDataset(plain).decode
    ids = expected[0]["tgt"]
    assert decode([*ids, 50_000]) == decode([*ids, 1])
    assert decode([*ids, 50_000]).startswith(PAIRS[0]["tgt"])


@pytest.mark.parametrize("layout", ["seq2seq", "pair"])
def test_head_shows_the_rows_of_a_batch_with_an_extra_field(styles, tmp_path, layout):
    samples = [{**pair, "score": n / 2} for n, pair in enumerate(PAIRS)]
    path = write_samples(tmp_path / "a", samples, tokenizer=styles["bert"].file)
    batch = next(iter(ShardDataset(path, batch_size=12, layout=layout, max_length=7)))
    (file := tmp_path / "state.json").write_text(json.dumps(batch.state))
    rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    expected = [
        (index / 2, ids[: sum(mask)])
        for index, (ids, mask) in zip(batch.indices.tolist(), rows, strict=True)
    ]
    key = "input_ids" if layout == "pair" else "src"
    lines = run_command("head", path, "--state", file, "--ids", "--json").splitlines()
    shown = [json.loads(line)["sample"] for line in lines]
    assert [(sample["score"], sample[key]) for sample in shown] == expected
    flags = ["--ids", "--json", "--layout", layout, "--max-length=7", "-n", 12]
    shown = map(json.loads, run_command("head", path, *flags).splitlines())
    assert [(sample["score"], sample[key]) for sample in shown] == sorted(expected)
    assert run_command("head", path, "--state", file).count("score") == 12


def test_head_shows_a_joined_prompt_without_eos(styles, tmp_path):
    write_samples(tmp_path, PAIRS[:1], tokenizer=styles["gpt2"].file, separator="\n")
    shown = json.loads(run_command("head", tmp_path, "--ids", "--json"))
    assert shown == {"input_ids": styles["gpt2"].encode("eins\none")}


@pytest.mark.parametrize("other_score", [0.25, 0.1])  # only 0.25 lets the shard use float32
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score > 0.99999999", [0]),
        ("score < 1.00000001 and score >= 0.7", [0, 1]),
        ("score == 0.7", [1]),
        ("score == 0.5009765625 or score in (1e300, 0.99999999)", [2]),
    ],
)
def test_where_does_not_round_to_the_dtype_of_a_shard(tmp_path, other_score, where, expected):
    scores = [1.0, float(np.float32(0.7)), 0.5009765625, other_score]
    with Writer(tmp_path) as writer:
        writer.write_all({"src": [5], "score": score} for score in scores)
    dataset = ShardDataset(Source(tmp_path, where=where), shuffle=False)
    assert [sample.index for sample in dataset] == expected
