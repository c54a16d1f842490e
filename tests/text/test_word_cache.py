"""The word cache never confuses two words."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from shardstream.ingest.strings import strings_to_column
from shardstream.text import word_cache
from tests.processes import run_process

# Words that differ in one byte, or only in length.
WORDS = [fill * length for fill in "a\0" for length in (*range(40), 254, 255, 256, 512)]
WORDS += ["a" * head + "b" + "a" * tail for head in range(12) for tail in range(12)]


@pytest.fixture(autouse=True)
def cache_small_inputs(monkeypatch):
    monkeypatch.setattr(word_cache, "MIN_INPUT_BYTES", 0)


def encode_bytes(texts):
    """Make each byte its own id."""
    column = strings_to_column(pa.array(texts))
    return word_cache.Column(column.values.astype("u4"), column.lengths)


def fail_to_encode(texts):
    pytest.fail(f"the cache was not used for {texts}")


def check_random_texts(cache, seed, text_count=20):
    rng = random.Random(seed)
    texts = [" ".join(rng.choices(WORDS, k=rng.randrange(7))) for _ in range(text_count)] * 4
    column = cache.encode(pa.array(["not in the slice", *texts])[1:])
    assert column.values.astype("u1").tobytes() == "".join(texts).encode()
    assert column.lengths.tolist() == list(map(len, texts))


@pytest.mark.parametrize("max_words", [100, 2**20])
def test_similar_words_keep_their_ids(monkeypatch, max_words):
    # With 100, the cache is full after the first call, and its 256 slots have many collisions.
    monkeypatch.setattr(word_cache, "MAX_WORDS", max_words)
    cache = word_cache.WordCache(fail_to_encode, encode_bytes)
    for seed in range(30):
        check_random_texts(cache, seed)


@pytest.mark.parametrize(("limit", "value"), [("MAX_WORDS", 16), ("_MAX_BYTES", 400)])
def test_texts_with_more_words_than_the_table_holds_keep_their_ids(monkeypatch, limit, value):
    monkeypatch.setattr(word_cache, limit, value)
    cache = word_cache.WordCache(encode_bytes, encode_bytes)
    for seed in range(60):
        check_random_texts(cache, seed, text_count=1 + seed % 4 * 8)


def test_each_distinct_word_is_encoded_once():
    encoded_words = []

    def encode_words(words):
        encoded_words.extend(words.to_pylist())
        return encode_bytes(words)

    cache = word_cache.WordCache(fail_to_encode, encode_words)
    cache.encode(pa.array(["a b a b a b"] * 3))
    cache.encode(pa.array(["b b c", "a c c"] * 3))
    assert encoded_words == ["a", " b", " a", "b", " c"]


def test_a_cache_stays_correct_after_an_error():
    errors = [KeyboardInterrupt()]

    def encode_words(words):
        if errors:
            raise errors.pop()
        return encode_bytes(words)

    cache = word_cache.WordCache(fail_to_encode, encode_words)
    with pytest.raises(KeyboardInterrupt):
        check_random_texts(cache, 0)
    check_random_texts(cache, 0)


def test_threads_share_a_cache():
    cache = word_cache.WordCache(fail_to_encode, encode_bytes)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(check_random_texts, [cache] * 200, range(200)))


def test_a_small_input_does_not_load_numba():
    source = """
import sys
import pyarrow as pa
from shardstream.text.word_cache import WordCache
print(WordCache(len, None).encode(pa.array(["a b c"] * 1000)), "numba" in sys.modules)
"""
    assert run_process(sys.executable, "-c", source).stdout == "1000 False\n"


def test_a_fork_while_an_augmentation_loads_the_kernels_does_not_deadlock():
    source = """
import faulthandler, os, threading, time
from shardstream.augment.text import _tokenizer_lock
from shardstream.plan.kernel_loading import load_kernels

faulthandler.dump_traceback_later(10, exit=True)
has_lock = threading.Event()

def encode():
    with _tokenizer_lock:
        has_lock.set()
        time.sleep(0.2)  # so that the fork starts first
        load_kernels("json")

threading.Thread(target=encode).start()
has_lock.wait()
if not os.fork():
    os._exit(0)
print(os.wait()[1])
"""
    assert run_process(sys.executable, "-c", source).stdout == "0\n"
