"""`Filters.exclude` finds the samples that overlap a test set."""

import json
import random

import pytest

from shardstream import Corpus, Filters, OptionError, Stream
from shardstream.encode.overlap import OverlapIndex
from tests.processes import run_command
from tests.support import read_samples, write_corpus

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = "Janet's ducks lay 16 eggs per day, and she eats three of them for breakfast every morning."
TEST_TEXTS = [
    LONG,
    "What is the capital of France?",
    "The quick brown fox jumps over the lazy dog.",
    "Guten Tag",
    "Yes.",
    "威尔士议会的一些议员担心自己会看起来像傻瓜",
]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_overlap_depends_on_the_length_of_the_test_text():
    overlapping = [
        f"Q: {LONG} A:",
        "JANET’S ducks lay １６ eggs per day – and she eats three of those",  # noqa: RUF001
        "Q: What is the capital of France?",
        "Please answer this one simple question: what is the capital of France\nA: Paris",
        "They typed that the quick brown fox jumps over the lazy dog all day, and then went home.",
        "Translate this into English.\n\nGuten Tag",
        "Q: Guten Tag!",
        "yes",
        "据报道，议会的一些议员担心自己会看起来很奇怪",  # noqa: RUF001
    ]
    distinct = [
        "Janet's ducks lay 16 eggs per day, and she eats four of them for breakfast every morning.",
        "What is the capital of France famous for?",
        "Guten Tag, Herr Meier",
        "Yes, I agree.",
        "He said: Yes.",
        "Is it? Yes.",
        "Yes.\nIt is.",
        "一些议员担心",
        "",
        "?!",
    ]
    matches = OverlapIndex(TEST_TEXTS, 13).find_overlaps(overlapping + distinct, is_side=True)
    assert matches.tolist() == [True] * len(overlapping) + [False] * len(distinct)


@pytest.mark.parametrize("ngram_size", [1, 4, 9])
def test_ngrams_match_like_a_set_of_tuples(ngram_size):
    rng = random.Random(ngram_size)
    vocabulary = [f"w{index}" for index in range({1: 400, 4: 7, 9: 2}[ngram_size])]
    test_texts = [rng.choices(vocabulary, k=rng.randint(9, 20)) for _ in range(9)]
    texts = [rng.choices(vocabulary, k=rng.randint(0, 20)) for _ in range(500)]

    def list_ngrams(words):
        return {tuple(words[i : i + ngram_size]) for i in range(len(words) - ngram_size + 1)}

    test_ngrams = set().union(*map(list_ngrams, test_texts))
    expected = [bool(list_ngrams(words) & test_ngrams) for words in texts]
    index = OverlapIndex([" ".join(words) for words in test_texts], ngram_size)
    assert index.find_overlaps([", ".join(words) for words in texts], True).tolist() == expected
    assert 0 < sum(expected) < len(expected)


def test_an_instruction_that_the_test_set_repeats_is_no_overlap():
    instruction = "Solve the following problem step by step, and put your final answer in a box."
    questions = [f"Tom{i} has {i} pears. How many remain after day{i}?" for i in range(30)]
    index = OverlapIndex([f"{instruction} {question}" for question in questions[:20]], 13)
    texts = [f"Q: {instruction} {question}" for question in questions]
    assert index.find_overlaps(texts, True).tolist() == [True] * 20 + [False] * 10


def test_ntrex_matches_despite_apostrophes_and_not_by_chance(real_data):
    for language in ("fra", "tha", "jpn", "zho-CN", "hin"):
        lines = (real_data / f"ntrex/newstest2019-ref.{language}.txt").read_text().splitlines()
        changed_lines = [line.translate({0x2019: "'", 0x27: "\u2019"}) for line in lines]
        assert OverlapIndex(lines, 13).find_overlaps(changed_lines, True).all()
        # Articles on one event share some quotations.
        assert OverlapIndex(lines[:1000], 13).find_overlaps(lines[1000:], True).mean() < 0.03


def test_an_alpaca_input_is_excluded(tmp_path):
    records = [
        {"instruction": "Translate.", "input": "Gute Nacht", "output": "Good night"},
        {"instruction": "Translate.", "input": "Bitte", "output": "Please"},
    ]
    (tmp_path / "test.de").write_text("Gute Nacht\n")
    summary = run_command(
        "write",
        tmp_path / "out",
        f"--input={write_jsonl(tmp_path / 'in.jsonl', [*records, records[1]])}",
        f"--exclude={tmp_path / 'test.de'}",
        f"--rejected={tmp_path / 'rejected.jsonl'}",
        "--dedup-near=0.8",
        "--tokenizer=google-t5/t5-small",
        "--json",
    )
    assert json.loads(summary)["filtered"] == {"excluded": 1, "near_duplicate": 1}
    entries = map(json.loads, (tmp_path / "rejected.jsonl").read_text().splitlines())
    assert [entry["sample"]["tgt"] for entry in entries] == ["Good night", "Please"]


def test_every_message_is_compared_except_the_test_sets_system_message(tmp_path):
    def make_chat(*texts):
        roles = ["system", *["user", "assistant"] * 2]
        texts = ["You are a helpful assistant who answers all questions of the user well.", *texts]
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    chats = [
        make_chat("Hello", "Hi", f"Q: {LONG}", "9"),
        make_chat("Tell a story", f"Once, {LONG}"),
        make_chat("Is it late?", "Yes."),
    ]
    write_corpus(
        tmp_path / "out",
        Corpus.records(write_jsonl(tmp_path / "in.jsonl", chats)),
        filters=Filters(exclude=write_jsonl(tmp_path / "test.jsonl", [make_chat(LONG, "Yes.")])),
        rejected=tmp_path / "rejected.jsonl",
        tokenizer=CHAT_TOKENIZER,
        chat=True,
    )
    entries = map(json.loads, (tmp_path / "rejected.jsonl").read_text().splitlines())
    assert [(entry["line"], entry["sample"]) for entry in entries] == [(1, chats[0]), (2, chats[1])]
    assert len(read_samples(tmp_path / "out")) == 1


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("test.csv", "title\nA|Q\nGröße|x\n".encode("latin-1")),
        ("test.de", "Größe\n".encode("latin-1")),
        ("test.de", "Größe\n".encode()),
        ("test.jsonl", '{"Q": "x", "A": "Größe", "B": "Tür"}'.encode()),
    ],
)
def test_a_test_set_is_read_with_the_options_of_the_input(tmp_path, name, data):
    (tmp_path / "in.csv").write_text("title\nQ|A|n\nSize|Größe|1\nDoor|Tür|2\n", "latin-1")
    (tmp_path / name).write_bytes(data)
    fields = {"src": "Q", "tgt": "A", "n": "n"}
    options = {"delimiter": "|", "skip_rows": 1, "encoding": "latin-1"}
    corpus = Corpus.records(tmp_path / "in.csv", fields, **options)
    write_corpus(tmp_path / "out", corpus, filters=Filters(exclude=tmp_path / name))
    assert [sample["src"] for sample in read_samples(tmp_path / "out")] == ["Door"]


def test_a_stream_excludes_overlap_in_any_string_field(tmp_path):
    (tmp_path / "test.txt").write_text(f"{LONG}\nnews\n")
    records = [{"src": "a", "note": f"See: {LONG}"}, {"src": "b", "note": "news"}]
    corpus = Corpus.records(records, {"src": "src", "note": "note"})
    stream = Stream.from_corpus(corpus, filters=Filters(exclude=tmp_path / "test.txt"))
    assert [sample["src"] for sample in stream] == ["b"]


def test_exclude_ngram_requires_a_test_set():
    with pytest.raises(OptionError, match="requires exclude"):
        Filters(exclude_ngram=8)
