"""`TextAugmentation` and lists of augmentations, against the tokenizer library's own encoding."""

import pickle

import numpy as np
import pytest
from tokenizers import Tokenizer

from shardstream import (
    Context,
    InputError,
    Mix,
    OptionError,
    Seq2Seq,
    ShardDataset,
    Source,
    StateError,
    SubwordSampling,
    TextAugmentation,
)
from tests.support import unpad_batch, write_samples
from tests.tiny_tokenizer import save_tiny_tokenizer

WORDS = ["the", "train", "is", "late", "Guten", "Morgen", "again", "today", "weather"]
_RNG = np.random.default_rng(0)
TEXTS = [
    {side: " ".join(_RNG.choice(WORDS, _RNG.integers(1, 9))) for side in ("src", "tgt")}
    for _ in range(60)
]
TEXTS[1] = {"src": "a ☃ today", "tgt": "the ☃"}  # there is no token for the snowman
UPPER_CASE = TextAugmentation(lambda text, _: text.upper())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    save_tiny_tokenizer(file, [*WORDS, *map(str.upper, WORDS), "snow! ="])
    return file


@pytest.fixture(scope="module")
def tokenizer(file):
    return Tokenizer.from_file(str(file))


def write_texts(path, file, **options):
    samples = [{**sample, "document": 0} for sample in TEXTS]
    return write_samples(path, samples, tokenizer=file, block_samples=16, **options)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, file):
    return write_texts(tmp_path_factory.mktemp("pairs"), file)


@pytest.fixture(scope="module")
def kept_pairs(tmp_path_factory, file):
    return write_texts(tmp_path_factory.mktemp("kept"), file, keep_text=["src", "tgt"])


def get_rows(batches):
    rows = {}
    for batch in batches:
        if not batch.is_filler:
            rows.update(zip(batch.indices.tolist(), unpad_batch(batch), strict=True))
    return rows


def read_rows(source, augment, **options):
    return get_rows(ShardDataset(source, max_tokens=300, augment=augment, **options))


def encode_pairs(tokenizer, texts):
    return {
        index: {side: tokenizer.encode(text).ids for side, text in sample.items()}
        for index, sample in enumerate(texts)
    }


def change_case(text, rng):
    return text.upper() if rng.random() < 0.5 else text


def test_decoded_text_is_changed_unless_it_has_unknown_tokens(pairs, tokenizer, caplog):
    expected = [{**sample, "src": sample["src"].upper()} for sample in TEXTS]
    expected[1] = TEXTS[1]
    assert read_rows(pairs, UPPER_CASE) == encode_pairs(tokenizer, expected)
    assert caplog.text.count("leaves 'src' unchanged") == 1


def test_kept_text_follows_a_swap_and_an_earlier_step(kept_pairs, tokenizer, caplog):
    swapped = Source(kept_pairs, fields={"src": "tgt", "tgt": "src"})
    replace_snowman = TextAugmentation(lambda text, _: text.replace("☃", "snow"))
    expected = [{"src": s["tgt"].upper().replace("☃", "snow"), "tgt": s["src"]} for s in TEXTS]
    assert read_rows(swapped, [UPPER_CASE, replace_snowman]) == encode_pairs(tokenizer, expected)
    assert not caplog.text


def test_ids_that_no_text_encodes_to_are_not_changed(tmp_path, file, tokenizer):
    ids = [tokenizer.token_to_id(piece) for piece in ("▁", "t", "h", "e")]
    path = write_samples(tmp_path, [{"src": [*ids, 1], "tgt": [*ids, 1]}], tokenizer=file)
    assert read_rows(path, UPPER_CASE) == read_rows(path, None)


def test_both_sides_get_the_same_draws_and_each_step_its_own(kept_pairs, tokenizer):
    add_mark = TextAugmentation(lambda text, rng: text + "!" * (rng.random() < 0.5))
    rows = read_rows(kept_pairs, [TextAugmentation(change_case, fields=["src", "tgt"]), add_mark])
    outcomes = set()
    for index in range(2, len(TEXTS)):
        source, target = (tokenizer.decode(rows[index][side]) for side in ("src", "tgt"))
        assert source.isupper() == target.isupper()
        outcomes.add((source.isupper(), source.endswith("!")))
    assert len(outcomes) == 4


def test_text_noise_combines_with_subword_sampling_and_resumes(pairs, tokenizer):
    def open_dataset(**options):
        augment = [TextAugmentation(change_case), SubwordSampling()]
        return ShardDataset(Mix({"a": pairs}), max_tokens=300, augment={"a": augment}, **options)

    dataset = open_dataset()
    first, *remaining = dataset
    rows = get_rows([first, *remaining])
    assert rows.keys() == set(range(len(TEXTS)))
    resampled_upper_count = 0
    for index in range(2, len(TEXTS)):
        text = tokenizer.decode(rows[index]["src"])
        assert text in (TEXTS[index]["src"], TEXTS[index]["src"].upper())
        resampled_upper_count += text.isupper() and tokenizer.encode(text).ids != rows[index]["src"]
    assert resampled_upper_count > 5
    assert get_rows(pickle.loads(pickle.dumps(dataset))) != rows  # the next epoch

    resumed_rows = {}
    for rank in range(2):
        resumed = open_dataset(rank=rank, world_size=2)
        resumed.load_state_dict(first.state)
        resumed_rows |= get_rows(resumed)
    assert resumed_rows == get_rows(remaining)


def test_a_list_of_one_accepts_the_state_of_its_item(pairs):
    first, *remaining = ShardDataset(pairs, max_tokens=300, augment=SubwordSampling())
    resumed = ShardDataset(pairs, max_tokens=300, augment=[SubwordSampling()])
    resumed.load_state_dict(first.state)
    assert get_rows(resumed) == get_rows(remaining)
    chained = ShardDataset(pairs, max_tokens=300, augment=[UPPER_CASE, SubwordSampling()])
    with pytest.raises(StateError):
        chained.load_state_dict(first.state)


def test_a_function_of_samples_passes_its_result_on(kept_pairs, tokenizer):
    def copy_target(sample, _):
        return {**sample, "src": sample["tgt"]}

    expected = [{**sample, "src": sample["tgt"].upper()} for sample in TEXTS]
    assert read_rows(kept_pairs, [copy_target, UPPER_CASE]) == encode_pairs(tokenizer, expected)


def test_each_sentence_of_a_context_is_changed_separately(kept_pairs, tokenizer):
    source = Source(kept_pairs, context=Context(by="document", separator="<sep>"))
    rows = read_rows(source, UPPER_CASE, layout=Seq2Seq(decoder_start_id=0))
    for index in range(1, len(TEXTS)):
        previous, current = (tokenizer.encode(TEXTS[i]["src"].upper()) for i in (index - 1, index))
        assert rows[index]["src"] == [*previous.ids[:-1], 3, *current.ids]


def test_unsupported_uses_raise(pairs, file, tmp_path):
    with pytest.raises(OptionError, match="Put TextAugmentation first"):
        read_rows(pairs, [SubwordSampling(), UPPER_CASE])
    with pytest.raises(InputError, match="must return a string, got None"):
        read_rows(pairs, TextAugmentation(lambda text, _: None))
    with pytest.raises(OptionError, match=r"got fields=\['de'\]"):
        read_rows(pairs, TextAugmentation(change_case, fields=["de"]))
    with pytest.raises(OptionError, match="whose pieces"):
        read_rows(pairs, UPPER_CASE, layout="causal", max_length=9, too_long="split")
    with pytest.raises(OptionError, match="written with a separator"):
        read_rows(write_texts(tmp_path, file, separator=" = "), UPPER_CASE, layout="causal")
