"""CI runs this directory under tokenizers 0.x and 1.x."""

import json
import random
import shutil
import sys
from functools import cache, lru_cache

import pyarrow as pa
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from shardstream import Corpus, Filters, InputError, ShardDataset, Tokenization, Writer
from shardstream.text import byte_level, word_cache
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.write import pipeline
from tests.processes import ROOT, run_cli, run_process
from tests.support import read_file_bytes, read_samples, unpad_batch, write_corpus, write_samples

T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
GPT2 = "openai-community/gpt2"
ROBERTA = "FacebookAI/roberta-base"
BERT = "google-bert/bert-base-uncased"
MBERT = "google-bert/bert-base-multilingual-cased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


@cache
def read_tokenizer_json(name):
    with open(hf_hub_download(name, "tokenizer.json"), encoding="utf-8") as file:
        return file.read()


@lru_cache(maxsize=4)
def load_library_tokenizer(spec_json):
    tokenizer = tokenizers.Tokenizer.from_str(spec_json)
    if hasattr(tokenizer, "compile"):
        return tokenizer.compile()
    return tokenizer


def encode_with_library(spec_json, texts, add_special_tokens=True):
    tokenizer = load_library_tokenizer(spec_json)
    encodings = tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]


def write_and_read_ids(tmp_path, text, tokenizer, **options):
    write_samples(
        tmp_path / "out",
        [{"src": text}],
        tokenizer=Tokenization(tokenizer, **options),
        mode="overwrite",
    )
    return read_samples(tmp_path / "out")[0]["src"]


def make_spec_json(name):
    """Return a Hub tokenizer, or a variant of T5 with the components of other real tokenizers."""
    if "/" in name:
        return read_tokenizer_json(name)
    spec = json.loads(read_tokenizer_json(T5))
    collapsing_normalizer = {
        "type": "Sequence",
        "normalizers": [spec["normalizer"], COLLAPSE_SPACES],
    }
    if name.endswith("BPE"):
        pieces = [piece for piece, _ in spec["model"]["vocab"]]
        ids = {piece: token_id for token_id, piece in enumerate(pieces)}
        pairs = [[piece[:-1], piece[-1]] for piece in pieces[3:-100]]
        merges = [[left, right] for left, right in pairs if left in ids and right in ids]
        spec["model"] = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": "<unk>"}
        spec["model"]["fuse_unk"] = True
    overrides = {
        "Metaspace BPE": {"normalizer": collapsing_normalizer, "pre_tokenizer": METASPACE},
        "word BPE": {"normalizer": {"type": "NFKC"}, "pre_tokenizer": {"type": "Whitespace"}},
        "first": {"normalizer": None, "pre_tokenizer": {**METASPACE, "prepend_scheme": "first"}},
        "unsplit": {"pre_tokenizer": {**METASPACE, "split": False}},
    }
    return json.dumps({**spec, **overrides[name]})


def record_cache_updates(monkeypatch):
    """Use word caches as for a large corpus, and return a list with an entry for each use."""
    monkeypatch.setattr(word_cache, "MIN_INPUT_BYTES", 0)
    calls = []
    encode_words = word_cache._WordTable.encode_words

    def encode_words_and_record(table, *arguments):
        calls.append(table.word_count)
        return encode_words(table, *arguments)

    monkeypatch.setattr(word_cache._WordTable, "encode_words", encode_words_and_record)
    return calls


@cache
def make_unusual_texts(count):
    """Return texts with control characters, combining marks and unusual whitespace."""
    rng = random.Random(0)
    unusual = [
        *"\t\r\n\0\x0c\x1f\x85\xa0\xad\u200b\u200d\u2028\u3000\ufeff\ufffd▁'\u0301\u0e33\u0600\uff9e",
        *(
            "  ",
            "\xb4",
            "¨",
            "'s",
            "12",
            "...",
            "漢字",
            "Σ",
            "ΑΣ",
            "👍🏽",
            "🏽",
            "ᄀ",
            "ᅡ",
            "\u0d4e",
            "ﷺ",
        ),
    ]
    code_points = rng.choices(range(0x2FFFF), k=300)
    unusual += [chr(code) for code in code_points if not 0xD800 <= code < 0xE000]
    words = [*["the", "a", "House", "of", "is", "1", ",", ".", "it"], *unusual]
    weights = [60] * 9 + [3] * 36 + [0.2] * (len(words) - 45)

    def make_word():
        return "".join(rng.choices(words, weights, k=rng.choice([1, 1, 2, 3])))

    return [
        "",
        " ",
        *(" ".join(make_word() for _ in range(rng.randint(1, 6))) for _ in range(count)),
    ]


@pytest.mark.parametrize(
    "name",
    [T5, XLMR, GPT2, ROBERTA, BERT, MBERT, SMOL, "Metaspace BPE", "word BPE", "first", "unsplit"],
)
def test_ids_match_library_in_16_languages_and_with_unusual_spacing(real_data, name, monkeypatch):
    files = sorted((real_data / "ntrex").glob("news*"))
    assert len(files) == 16
    texts = [line for file in files for line in file.read_bytes().decode().split("\r\n")]
    texts = texts[len(name) % 16 :: 16]  # 125 lines of each language, which vary by tokenizer
    texts += make_unusual_texts(9000)
    monkeypatch.setattr(byte_level, "MIN_BYTES_PER_TOKEN", 0)  # as for a large corpus
    spec_json = make_spec_json(name)
    tokenizer = JsonTokenizer(spec_json.encode(), name)
    cache_updates = record_cache_updates(monkeypatch)
    # The cache is used only if repeated words make up half of the bytes.
    padding_line = " ".join(["information"] * 10)
    padding = [padding_line] * (pa.array(texts).nbytes // len(padding_line))
    column = tokenizer.encode(pa.array(texts + padding)).slice(0, len(texts))
    actual_rows = pa.LargeListArray.from_arrays(column.bounds, column.values).to_pylist()
    expected_rows = encode_with_library(spec_json, texts, add_special_tokens=False)
    mismatched_texts = [
        text
        for text, actual, expected in zip(texts, actual_rows, expected_rows, strict=True)
        if actual != expected
    ]
    assert mismatched_texts == []
    assert bool(cache_updates) == (name not in ("unsplit", GPT2, ROBERTA, SMOL))


def test_full_word_cache_does_not_change_ids(monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_WORDS", 150)
    word_counts = record_cache_updates(monkeypatch)
    tokenizer = JsonTokenizer(read_tokenizer_json(BERT).encode(), BERT)
    texts = make_unusual_texts(600)
    for start in range(0, 600, 50):
        batch = texts[start : start + 50] * 3
        expected_rows = encode_with_library(read_tokenizer_json(BERT), batch, False)
        expected = [token_id for row in expected_rows for token_id in row]
        assert tokenizer.encode(pa.array(batch)).values.tolist() == expected
    assert max(word_counts) > 150


@pytest.mark.parametrize(
    ("name", "pad_id", "eos"),
    [(T5, 0, []), (BERT, 0, []), (ROBERTA, 1, []), (GPT2, 50256, [50256])],
)
def test_write_command_stores_ids_eos_and_pad_id(real_data, tmp_path, name, pad_id, eos):
    files = [real_data / f"ntrex/newstest2019-{part}.txt" for part in ("ref.deu", "src.eng")]
    run_cli("write", tmp_path, "--src", files[0], "--tgt", files[1], "--tokenizer", name)
    src, tgt = (
        encode_with_library(read_tokenizer_json(name), file.read_bytes().decode().split("\r\n"))
        for file in files
    )
    rows = {}
    for batch in ShardDataset(tmp_path, max_tokens=4096):
        rows.update(zip(batch.indices.tolist(), unpad_batch(batch), strict=True))
        assert (batch["input_ids"][batch["attention_mask"] == 0] == pad_id).all()
    assert rows == {row: {"src": src[row] + eos, "tgt": tgt[row] + eos} for row in range(1997)}


@pytest.mark.usefixtures("worker_processes")
def test_output_is_identical_for_any_process_count(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "TEXT_TASK_BYTES", 20_000)
    monkeypatch.setattr(word_cache, "MIN_INPUT_BYTES", 0)  # in this process, but not in workers
    texts = make_unusual_texts(6000)
    table = pa.table({"src": texts, "tgt": texts[::-1]})
    outputs = []
    for processes, batch_size in ((1, 6002), (3, 300)):
        options = {"tokenizer": T5, "processes": processes, "filters": Filters(duplicates=True)}
        url = write_corpus(tmp_path / str(batch_size), table.to_batches(batch_size), **options)
        outputs.append(read_file_bytes(url))
    assert outputs[0] == outputs[1]


def test_truncation_keeps_prefix_and_suffix(tmp_path):
    write_samples(tmp_path, [{"src": "a b c d e", "tgt": "a"}], tokenizer=BERT)
    expected = [
        dict(
            zip(
                ("src", "tgt"),
                encode_with_library(read_tokenizer_json(BERT), ["a b", "a"]),
                strict=True,
            )
        )
    ]
    assert read_samples(tmp_path, max_length=4) == expected
    assert unpad_batch(next(iter(ShardDataset(tmp_path, max_tokens=4, max_length=4)))) == expected
    with pytest.raises(ValueError, match="longest takes 7"):
        ShardDataset(tmp_path, max_tokens=6)
    with pytest.raises(ValueError, match="no room"):
        ShardDataset(tmp_path, max_length=2)


def test_padding_and_truncation_saved_in_the_file_are_not_applied(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert [len(write_and_read_ids(tmp_path, text, name)) for text in ("a", "a " * 300)] == [3, 302]


@pytest.mark.parametrize(
    ("name", "token", "control_id"),
    [(T5, "</s>", 1), (BERT, "[SEP]", 102), (GPT2, "<|endoftext|>", 50256)],
)
@pytest.mark.parametrize("repeats", [1, 50])
def test_literal_control_token_stays_text_unless_enabled(
    tmp_path, monkeypatch, name, token, control_id, repeats
):
    monkeypatch.setattr(word_cache, "MIN_INPUT_BYTES", 0)  # repeated words then use the cache
    text = " ".join([f"a {token} b"] * repeats)
    assert write_and_read_ids(tmp_path, text, name).count(control_id) == 1
    [expected] = encode_with_library(read_tokenizer_json(name), [text])
    assert (
        write_and_read_ids(tmp_path, text, name, control_tokens=True)[: len(expected)] == expected
    )


@pytest.mark.parametrize(("name", "eos"), [(T5, []), (ROBERTA, []), (GPT2, [50256])])
def test_task_prefix_matches_joined_text_and_is_not_truncated(tmp_path, name, eos):
    task = "translate English to German: "
    text = "Good morning to you"
    expected = encode_with_library(read_tokenizer_json(name), [task + text])[0] + eos
    assert write_and_read_ids(tmp_path, text, name, prefix=task) == expected
    [truncated] = read_samples(tmp_path / "out", max_length=len(expected) - 3)
    assert truncated["src"] == expected[:-4] + expected[-1:]
    assert ShardDataset(tmp_path / "out").decode(expected).strip() == text


@pytest.mark.parametrize(("name", "size"), [(T5, 32_100), (BERT, 30_522), (GPT2, 50_257)])
def test_added_tokens_get_the_next_ids(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(word_cache, "MIN_INPUT_BYTES", 0)  # as for a large corpus
    added = {"added_tokens": ["covid19"], "added_special_tokens": ["<2de>"]}
    ids = write_and_read_ids(tmp_path, "<2de> a covid19 " * 20, name, **added)
    assert [token_id for token_id in ids if token_id >= size] == [size + 1, size] * 20
    assert ShardDataset(tmp_path / "out").decode(ids).replace(" ", "") == "acovid19" * 20


def test_special_ids_can_be_set_for_each_side(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("a ☃\n")
    flags = [
        "--bos-id",
        "tgt=7",
        "--eos-id",
        "8",
        "--eos-id",
        "src=9",
        "--unk-id",
        "src=5",
        "--pad-id",
        "6",
    ]
    sides = ["--tokenizer", f"src={BERT}", "--tokenizer", f"tgt={T5}"]
    result = run_cli("write", tmp_path / "out", "--src", file, "--tgt", file, *sides, *flags)
    assert read_samples(tmp_path / "out") == [{"src": [101, 1037, 5, 9], "tgt": [7, 3, 9, 3, 2, 8]}]
    assert "50.00% unknown, pad id 6" in result.stdout


@pytest.mark.parametrize("name", [BERT, MBERT])
def test_bert_vocab_txt_matches_its_tokenizer_json(real_data, tmp_path, name):
    vocab_file = shutil.copy(hf_hub_download(name, "vocab.txt"), tmp_path)
    files = [real_data / f"ntrex/newstest2019-ref.{code}.txt" for code in ("zho-CN", "deu")]

    def tokenize_corpus(directory_name, tokenizer):
        options = {"tokenizer": tokenizer, "filters": Filters(max_unknown=1)}
        url = write_corpus(tmp_path / directory_name, Corpus.parallel(*files), **options)
        return read_samples(url)

    assert tokenize_corpus("actual", vocab_file) == tokenize_corpus("expected", name)


def test_only_a_newline_ends_a_line_of_vocab_txt(tmp_path):
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "\u2028",
        "##\u2028",
        "\x85",
        "a\rb",
        "",
        "汉",
        "字",
    ]
    file = tmp_path / "vocab.txt"
    file.write_bytes(("\ufeff" + " \r\n".join(tokens)).encode())
    assert write_and_read_ids(tmp_path, "汉字", file) == [2, 9, 10, 3]


def test_the_pair_template_is_kept():
    template = JsonTokenizer(read_tokenizer_json(BERT).encode(), BERT).pair_template
    assert template == ((101, 0), ("A", 0), (102, 0), ("B", 1), (102, 1))


def test_directory_config_sets_special_tokens(tmp_path):
    shutil.copy(hf_hub_download(GPT2, "tokenizer.json"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "#"}}')
    assert write_and_read_ids(tmp_path, "a", tmp_path) == [64, 2]


def test_file_with_fixed_language_token_is_rejected(tmp_path):
    spec_json = next((ROOT / "tests/golden/v1/text").glob("tokenizer-*")).read_text()
    file = tmp_path / "nllb.json"
    file.write_text(spec_json.replace("<s>", "eng_Latn"))
    with pytest.raises(InputError, match=r"eng_Latn.*src_lang"):
        Writer(tmp_path / "out", tokenizer=file)


def test_missing_transformers_error_names_install_command(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "NllbTokenizer"}')
    # A new process, since an earlier test may have resolved the lazy import in this one.
    program = (
        "import sys, shardstream; sys.modules['transformers'] = None; "
        "shardstream.Writer(sys.argv[1] + '/out', tokenizer=sys.argv[1])"
    )
    result = run_process(sys.executable, "-c", program, tmp_path, check=False)
    error = result.stderr.splitlines()[-1]
    assert "InputError" in error
    assert error.endswith("pip install transformers")


@pytest.mark.parametrize("name", ["mine.json", "mine.model", "mine.txt"])
@pytest.mark.parametrize("content", [None, "", json.dumps({"a": 1, "b": 2})])
def test_error_names_invalid_tokenizer_file(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name):
        Writer(tmp_path / "out", tokenizer=tmp_path / name)


def test_head_escapes_characters_that_the_locale_lacks(tmp_path):
    write_samples(tmp_path, [{"src": "né"}], tokenizer=GPT2)
    assert run_cli("head", tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout == "0  src  n\\xe9\n"


def test_head_does_not_interpret_markup_or_escape_codes(tmp_path):
    write_samples(tmp_path, [{"src": "[bold]\x1b[31mrot", "tgt": "red\n"}], tokenizer=GPT2)
    assert run_cli("head", tmp_path).stdout == "0  src  [bold]\\x1b[31mrot\n   tgt  red\\n\n"
