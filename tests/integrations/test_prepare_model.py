import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.utils.data import DataLoader

from shardstream import (
    BiEncoder,
    Chat,
    Corpus,
    Loader,
    Mix,
    OptionError,
    RandomAccessDataset,
    ShardDataset,
    Source,
    Stream,
    Tokenization,
)
from shardstream.integrations.transformers import ShardTrainer, prepare_model
from tests.support import write_corpus, write_samples

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>", "<s>", "<end>"]
WORDS = [*"abcdefghij", "query:", "passage:", "user", "assistant", "Hello", "hello"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
ALL_POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
CHATS = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]


def make_tokenizer(words=WORDS, template="$A", **options):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 3), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **options
    )


def make_model(family="Llama", model_class=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return model_class.from_config(getattr(transformers, f"{family}Config")(**SIZES | options))


def make_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[:10], rng.integers(1, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def text_pairs(tmp_path_factory):
    samples = [{"src": text, "tgt": text} for text in make_texts(12)]
    return write_samples(tmp_path_factory.mktemp("text_pairs"), samples, tokenizer=make_tokenizer())


def open_packed(path, batch_size=2):
    return ShardDataset(path, layout="packed", max_length=32, batch_size=batch_size)


def get_features(batch, field):
    names = [key for key in batch if key.startswith(f"{field}_") or key == "sample_mask"]
    return {name.removeprefix(f"{field}_"): batch[name] for name in names}


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


def test_another_vocabulary_raises_for_every_kind_of_dataset(text_pairs):
    corpus = Corpus.records([{"src": "a", "tgt": "b"}])
    for dataset in (
        ShardDataset(text_pairs, batch_size=2),
        Loader(ShardDataset(Mix({"a": text_pairs}), batch_size=2)),
        RandomAccessDataset(text_pairs),
        Stream(ShardDataset(text_pairs)).bucket(batch_size=2),
        Stream.from_corpus(corpus, tokenizer=make_tokenizer()).bucket(batch_size=2),
    ):
        prepare_model(make_model(), dataset, make_tokenizer([*WORDS, "extra"]))
        with pytest.raises(OptionError, match="Id 5 is 'a' in the dataset, and 'hello'"):
            prepare_model(make_model(), dataset, make_tokenizer(WORDS[::-1]))
        with pytest.raises(OptionError, match="has 12 embeddings"):
            prepare_model(make_model(vocab_size=12), dataset)


def test_the_default_tokenizer_is_that_of_the_checkpoint(text_pairs, tmp_path):
    dataset = ShardDataset(text_pairs, layout="causal", batch_size=2)
    make_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    prepare_model(model, dataset)
    make_tokenizer(WORDS[::-1]).save_pretrained(tmp_path)
    for wrapped in (model, Wrapper(model), torch.nn.DataParallel(model)):
        with pytest.raises(OptionError, match="vocabularies differ"):
            prepare_model(wrapped, dataset)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = ShardTrainer(model, args, train_dataset=dataset)
    for run in (trainer.train, lambda: trainer.evaluate(dataset)):
        with pytest.raises(OptionError, match="vocabularies differ"):
            run()


def test_the_tokenizer_gets_the_added_tokens_of_the_data(tmp_path):
    tokenization = Tokenization(make_tokenizer(), added_special_tokens=["<2de>"])
    write_samples(tmp_path, [{"src": "<2de> a", "tgt": "b"}], tokenizer=tokenization)
    dataset = ShardDataset(tmp_path, batch_size=1)
    tokenizer = make_tokenizer()
    for _ in range(2):
        prepare_model(make_model(), dataset, tokenizer)
    assert tokenizer.encode("<2de> a </s>") == next(iter(dataset))["input_ids"][0].tolist()


def write_chats(path, template, **options):
    file = path.with_suffix(".jinja")
    file.write_text(template)
    return write_samples(path, CHATS, tokenizer=make_tokenizer(), chat=Chat(file, **options))


def test_a_saved_model_has_the_chat_template_of_its_data(tmp_path):
    path = write_chats(tmp_path / "chats", "{{ start }} " + TEMPLATE, options={"start": "c"})
    dataset = ShardDataset(path, layout="causal", batch_size=1)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no")
    tokenizer = make_tokenizer(chat_template=TEMPLATE)
    trainer = ShardTrainer(make_model(), args, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.evaluate(dataset)
    trainer.save_model(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    ids = saved.apply_chat_template(CHATS[0]["messages"])["input_ids"]
    assert ids == next(iter(dataset))["input_ids"][0].tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert ids[-1] in model.generation_config.eos_token_id
    make_tokenizer().save_pretrained(tmp_path / "base")
    model.config.name_or_path = str(tmp_path / "base")
    with pytest.raises(OptionError, match="Pass the tokenizer"):
        prepare_model(model, dataset)


def test_two_chat_templates_raise(tmp_path):
    paths = {
        "first": write_chats(tmp_path / "first", TEMPLATE),
        "last": write_chats(tmp_path / "last", TEMPLATE, learn="last"),
        "other": write_chats(tmp_path / "other", "c " + TEMPLATE),
    }

    def open_mix(*names):
        return ShardDataset(Mix({n: paths[n] for n in names}), layout="causal", batch_size=1)

    tokenizer = make_tokenizer()
    prepare_model(make_model(), open_mix("first", "last"), tokenizer)
    with pytest.raises(OptionError, match="different chat templates"):
        prepare_model(make_model(), open_mix("other"), tokenizer)
    with pytest.raises(OptionError, match="different chat templates"):
        prepare_model(make_model(), open_mix("first", "other"))


def test_a_template_that_is_not_stored_is_identified_by_its_hash(tmp_path):
    path = write_chats(tmp_path / "chats", TEMPLATE, learn="last")
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["provenance"][0]["chat_template"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    dataset = ShardDataset(path, layout="causal", batch_size=1)
    prepare_model(make_model(), dataset, make_tokenizer(chat_template=TEMPLATE))
    with pytest.raises(OptionError, match="does not store its chat template"):
        prepare_model(make_model(), dataset, make_tokenizer(chat_template="c " + TEMPLATE))


def test_a_validation_set_with_other_class_ids_raises(tmp_path):
    def open_classes(name, classes):
        records = [{"a": "a", "y": label} for label in classes]
        corpus = Corpus.records(records, {"src": "a"}, label="y")
        path = write_corpus(tmp_path / name, corpus, tokenizer=make_tokenizer())
        return ShardDataset(path, layout="pair", batch_size=2)

    train = open_classes("train", ["bad", "good", "neutral"])
    valid = open_classes("valid", ["good", "neutral"])
    model_class = transformers.AutoModelForSequenceClassification
    model = make_model("Bert", model_class, num_labels=3)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(OptionError, match="class 0 is 'good'"):
        ShardTrainer(model, args, train_dataset=train).evaluate(valid)
    prepare_model(model, train)
    assert model.config.id2label == {0: "bad", 1: "good", 2: "neutral"}
    with pytest.raises(OptionError, match="class 0 is 'good'"):
        ShardTrainer(model, args).evaluate(valid)
    renumbered = Source(tmp_path / "valid", labels=train.labels)
    prepare_model(model, ShardDataset(renumbered, layout="pair", batch_size=2))
    with pytest.raises(OptionError, match="num_labels=3"):
        prepare_model(make_model("Bert", model_class), train)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("Llama", {}, None),
        ("GPT2", {}, None),
        ("Bloom", {}, "see each other"),
        ("Mamba", {}, "see each other"),
        ("Roberta", {"is_decoder": True}, "other logits"),
    ],
)
def test_packed_batches_need_the_padded_logits(text_pairs, dtype, family, options, message):
    dataset = open_packed(text_pairs)
    # `prepare_model` adds the offset of RoBERTa's positions.
    message_if_prepared = None if family == "Roberta" else message
    for run, expected_message in (
        (lambda model: prepare_model(Wrapper(model), dataset), message_if_prepared),
        (lambda model: model(**next(iter(dataset))), message),
    ):
        model = make_model(family, **options).to(dtype)
        model.get_input_embeddings().eval()
        modes = [module.training for module in model.modules()]
        if expected_message:
            with pytest.raises(OptionError, match=expected_message):
                run(model)
        else:
            run(model)
        assert [module.training for module in model.modules()] == modes


def test_the_guard_runs_once_and_keeps_the_loss(text_pairs):
    model = make_model("GPT2")
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    batch = next(iter(DataLoader(open_packed(text_pairs), batch_size=None)))
    losses = []
    for run in (model, model, model.forward):
        calls.clear()
        torch.manual_seed(0)  # the probe must not consume the random numbers of dropout
        losses.append((run(**batch).loss.item(), len(calls)))
    assert losses[0][0] == losses[2][0]
    assert losses[1] == losses[2]


def test_the_guard_compiles_into_one_graph(text_pairs):
    batch = next(iter(open_packed(text_pairs)))
    model = make_model()
    step = torch.compile(lambda batch: model(**batch).loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(step(batch), model(**batch).loss)
    with pytest.raises(OptionError, match="see each other"):
        torch.compile(make_model("Bloom"), backend="eager")(**batch)


@pytest.mark.parametrize(
    ("family", "template", "pooling_mode", "side"),
    [
        ("Llama", "$A", "lasttoken", "left"),
        ("Llama", "<s> $A", "mean", "right"),
        ("Bert", "<s> $A </s>", ALL_POOLING_MODES, "right"),
    ],
)
@pytest.mark.parametrize("padding_free", [False, True])
def test_embeddings_equal_those_of_encode(
    tmp_path, family, template, pooling_mode, side, padding_free
):
    make_model(family, transformers.AutoModel).save_pretrained(tmp_path / "model")
    make_tokenizer(template=template, padding_side=side).save_pretrained(tmp_path / "model")
    pooling = Pooling(16, pooling_mode, include_prompt=False)
    head = [Dense(pooling.get_embedding_dimension(), 8), Normalize()]
    modules = [Transformer(str(tmp_path / "model")), pooling, *head]
    model = SentenceTransformer(modules=modules, device="cpu").eval()
    model.max_seq_length = 8
    texts = make_texts(9)
    prompts = {"first": "query: ", "second": "passage: a "}
    expected = {
        name: model.encode(texts, prompt=prompt, convert_to_tensor=True)
        for name, prompt in {**prompts, "none": None}.items()
    }
    paths = {}
    for name, prompt in prompts.items():
        directory = tmp_path / "model"
        tokenizer = {"src": Tokenization(directory, prefix=prompt), "tgt": directory}
        samples = [{"src": text, "tgt": text} for text in texts]
        paths[name] = write_samples(tmp_path / name, samples, tokenizer=tokenizer)
    dataset = ShardDataset(Mix(paths), layout=BiEncoder(padding_free=padding_free), max_tokens=96)
    if padding_free:
        with pytest.raises(OptionError, match="Call prepare_model"):
            model(get_features(next(iter(dataset)), "src"))
    for _ in range(2):
        prepare_model(model, dataset)
    embed = model
    if padding_free and family == "Bert":
        embed = torch.compile(model, backend="eager", fullgraph=True, dynamic=False)
    for batch in dataset:
        rows = batch.indices % len(texts)
        names = [dataset.sources[source] for source in batch.sources]
        for field, row_names in (("src", names), ("tgt", ["none"] * len(rows))):
            embeddings = [expected[name][row] for name, row in zip(row_names, rows, strict=True)]
            actual = embed(get_features(batch, field))["sentence_embedding"]
            assert actual.isfinite().all()
            assert len(actual) == len(batch.get("sample_mask", rows))
            torch.testing.assert_close(actual[: len(rows)], torch.stack(embeddings))
    torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), expected["none"])


def test_padding_free_embeddings_have_the_gradients_of_padded_ones(tmp_path):
    directory = tmp_path / "model"
    make_model("XLMRoberta", transformers.AutoModel, pad_token_id=0).save_pretrained(directory)
    make_tokenizer(template="<s> $A </s>").save_pretrained(directory)
    modules = [Transformer(str(directory)), Pooling(16, ALL_POOLING_MODES), Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu").eval()
    texts = make_texts(9)
    samples = [{"src": text, "tgt": text} for text in texts]
    path = write_samples(tmp_path / "pairs", samples, tokenizer=directory)
    dataset = ShardDataset(path, layout=BiEncoder(padding_free=True), max_tokens=96)
    prepare_model(model, dataset)
    batch = next(iter(dataset))
    weights = torch.randn(len(batch.indices), 16 * len(ALL_POOLING_MODES))
    gradients = []
    for features in (
        get_features(batch, "src"),
        model.preprocess([texts[i] for i in batch.indices]),
    ):
        model.zero_grad()
        (model(features)["sentence_embedding"][: len(weights)] * weights).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_special_tokens_that_an_embedding_model_would_not_add_raise(text_pairs, tmp_path):
    dataset = ShardDataset(text_pairs, layout="bi_encoder", batch_size=2)
    encoder = make_model("Bert", transformers.AutoModel)
    with pytest.raises(OptionError, match="add_eos_token"):
        prepare_model(encoder, dataset, make_tokenizer())
    encoder.save_pretrained(tmp_path)
    make_tokenizer(template="<s> $A </s>").save_pretrained(tmp_path)
    with pytest.raises(OptionError, match=r"the model adds \(3,\) and \(1,\)"):
        prepare_model(SentenceTransformer(str(tmp_path)), dataset)


@pytest.mark.parametrize(
    "option",
    [
        {"per_device_train_batch_size": 4},
        {"per_device_eval_batch_size": 4},
        {"dataloader_drop_last": True},
        {"data_seed": 1},
        {"auto_find_batch_size": True},
        {"train_sampling_strategy": "sequential"},
    ],
)
def test_training_arguments_about_batches_raise(text_pairs, tmp_path, option):
    dataset = ShardDataset(text_pairs, batch_size=2)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, **option)
    trainer = ShardTrainer(make_model(), args, train_dataset=dataset, eval_dataset=dataset)
    with pytest.raises(OptionError, match=f"{next(iter(option))}=.* does not apply"):
        trainer.train()


def test_a_data_collator_raises(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(OptionError, match="data_collator does not apply"):
        ShardTrainer(make_model(), args, list)
