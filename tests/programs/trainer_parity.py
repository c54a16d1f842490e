"""Runs shardstream's trainers and their base classes on the same rows, on any number of ranks."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.cross_encoder.losses import MSELoss
from sentence_transformers.sentence_transformer.losses import (
    DistillKLDivLoss,
    MarginMSELoss,
    MultipleNegativesRankingLoss,
)
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from trl import DPOConfig, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig

from shardstream import BiEncoder, Causal, Corpus, Pair, Preference, Seq2Seq, ShardDataset, Writer
from shardstream.integrations import sentence_transformers as sentence_trainers
from shardstream.integrations import transformers as transformers_trainers
from shardstream.integrations import trl as trl_trainers
from tests.support import write_corpus

SAMPLE_COUNT = 24
MAX_LENGTH = 20
SIZES = {
    "vocab_size": 60,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.2,
}
# By task: the directory of its data, its layout and the layout's options.
LAYOUTS = {
    "causal": ("answers", Causal, {"drop_undesirable": False}),
    "sft": ("answers", Causal, {"drop_undesirable": False}),
    "kto": ("answers", Causal, {"keep": ["label"]}),
    "dpo": ("preferences", Preference, {}),
    "reward": ("preferences", Preference, {"keep": ["margin"]}),
    "seq2seq": ("pairs", Seq2Seq, {}),
    "classifier": ("pairs", Pair, {}),
    "regressor": ("pairs", Pair, {"label": "score"}),
    "bi_encoder": ("pairs", BiEncoder, {"label": "score", "no_duplicates": False}),
    "cross_encoder": ("pairs", Pair, {}),
    "retrieval": ("lists", BiEncoder, {"negative_count": 3, "label": "scores"}),
}
# The task of each new trainer, with the options of each of its losses.
CASES = [
    ("reward", {"center_rewards_coefficient": 0.1}),
    ("kto", {"undesirable_weight": 1.5}),
    ("kto", {"loss_type": "apo_zero_unpaired"}),
    ("cross_encoder", {}),
    ("cross_encoder", {"class_count": 2}),
    ("cross_encoder", {"loss": MSELoss}),
]
RESUMED_TASKS = ["reward", "kto", "cross_encoder", "retrieval"]


def make_records():
    rng = np.random.default_rng(0)

    def draw_text():
        return "".join(f" {word}" for word in rng.integers(5, 60, rng.integers(1, 8)))

    texts = ("prompt", "chosen", "rejected")
    return [
        {name: draw_text() for name in texts} | {"label": int(rng.integers(2)), "score": index / 8}
        for index in range(SAMPLE_COUNT)
    ]


def make_retrieval_records():
    """The first word of a text identifies it within its record."""
    rng = np.random.default_rng(0)
    records = []
    for _ in range(SAMPLE_COUNT):
        query, *texts = (
            " ".join(map(str, [first_word, *rng.integers(5, 60, rng.integers(6))]))
            for first_word in rng.permutation(np.arange(5, 60))[: rng.integers(5, 10)]
        )
        scores = rng.normal(size=len(texts)).tolist()
        records.append(
            {"query": query, "pos": texts[:2], "neg": texts[2:]}
            | {"pos_scores": scores[:2], "neg_scores": scores[2:]}
        )
    return records


def make_tokenizer(has_template):
    words = ["<pad>", "</s>", "<unk>", "<s>", "<mask>", *map(str, range(5, 60))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if has_template:
        backend.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 3))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"] + ["token_type_ids"] * has_template,
    )


def write_inputs(directory):
    """Write the tiny models and the datasets."""
    torch.manual_seed(0)
    llama = transformers.LlamaConfig(**SIZES, num_labels=1, eos_token_id=1)
    # Larger random weights make a worse model, so KTO's KL term is positive.
    reference = transformers.LlamaConfig(**SIZES | {"initializer_range": 0.4})
    bert = SIZES | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    bart = transformers.MBartConfig(
        **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 16),
        vocab_size=60,
        dropout=0,
        init_std=0.2,
        max_position_embeddings=40,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=3,
        decoder_start_token_id=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        forced_eos_token_id=1,
    )
    classifier = transformers.BertForSequenceClassification
    for name, model in {
        "llama": transformers.LlamaForCausalLM(llama),
        "llama-reference": transformers.LlamaForCausalLM(reference),
        "llama-reward": transformers.LlamaForSequenceClassification(llama),
        "bert-1": classifier(transformers.BertConfig(**bert, num_labels=1)),
        "bert-2": classifier(transformers.BertConfig(**bert, num_labels=2)),
        "mbart": transformers.MBartForConditionalGeneration(bart),
    }.items():
        model.save_pretrained(directory / name)
        make_tokenizer("llama" not in name).save_pretrained(directory / name)
    answer_fields = {"src": "prompt", "tgt": "chosen", "label": "label"}
    preference_fields = {name: name for name in ("prompt", "chosen", "rejected")}
    for name, fields, options in (
        ("answers", answer_fields, {"separator": ""}),
        ("preferences", preference_fields | {"margin": "score"}, {}),
        ("pairs", answer_fields | {"score": "score"}, {}),
    ):
        tokenizer = make_tokenizer(name == "pairs")
        with Writer(directory / name, tokenizer=tokenizer, **options) as writer:
            for record in make_records():
                writer.write({field: record[column] for field, column in fields.items()})


def write_retrieval_input(directory):
    tokenizer = make_tokenizer(has_template=True)
    write_corpus(directory / "lists", Corpus.records(make_retrieval_records()), tokenizer=tokenizer)


def open_dataset(directory, task, source=None, layout=None, **options):
    name, layout_class, layout_options = LAYOUTS[task]
    layout = layout_class(**layout_options | (layout or {}))
    options = {"max_length": MAX_LENGTH} | options
    return ShardDataset(source or directory / name, layout=layout, **options)


def make_trainer(directory, task, dataset, trainer_class=None, **options):
    """Return a trainer for `task` with a new model. `options` are mostly training arguments."""
    keywords = {"train_dataset": dataset}
    for name in options.keys() & {"loss", "compute_metrics", "compute_loss_func", "eval_dataset"}:
        keywords[name] = options.pop(name)
    config_class = transformers.TrainingArguments
    default_class = transformers_trainers.ShardTrainer
    model = str(directory / "llama")
    if task in ("kto", "dpo"):
        # With a reference that differs from the policy, the first step has a KL term.
        load = transformers.LlamaForCausalLM.from_pretrained
        keywords["ref_model"] = load(directory / "llama-reference")
    match task:
        case "causal":
            model = transformers.LlamaForCausalLM.from_pretrained(model)
        case "sft":
            config_class, default_class = SFTConfig, trl_trainers.ShardSFTTrainer
        case "kto":
            config_class, default_class = KTOConfig, trl_trainers.ShardKTOTrainer
        case "dpo":
            config_class, default_class = DPOConfig, trl_trainers.ShardDPOTrainer
        case "reward":
            config_class, default_class = RewardConfig, trl_trainers.ShardRewardTrainer
            model += "-reward"
        case "seq2seq":
            config_class = transformers.Seq2SeqTrainingArguments
            default_class = transformers_trainers.ShardSeq2SeqTrainer
            model = transformers.MBartForConditionalGeneration.from_pretrained(directory / "mbart")
        case "classifier" | "regressor":
            name = "bert-2" if task == "classifier" else "bert-1"
            model = transformers.BertForSequenceClassification.from_pretrained(directory / name)
        case "bi_encoder" | "retrieval":
            config_class = SentenceTransformerTrainingArguments
            default_class = sentence_trainers.ShardSentenceTransformerTrainer
            model = SentenceTransformer(str(directory / "bert-1"))
            loss = DistillKLDivLoss if task == "retrieval" else MultipleNegativesRankingLoss
            keywords.setdefault("loss", loss)
        case "cross_encoder":
            config_class = CrossEncoderTrainingArguments
            default_class = sentence_trainers.ShardCrossEncoderTrainer
            model = CrossEncoder(str(directory / f"bert-{options.pop('class_count', 1)}"))
    defaults = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.01}
    defaults |= {"max_grad_norm": 0, "gradient_checkpointing": False}
    defaults |= {"output_dir": str(directory / "run")}
    args = config_class(**defaults | options)
    return (trainer_class or default_class)(model=model, args=args, **keywords)


def train(trainer, **options):
    """Return the logs of the updates, each with its gradient."""
    gradients = []

    class GradientRecorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            parameters = trainer.model.parameters()
            gradients.append(
                torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
            )

    trainer.add_callback(GradientRecorder())
    trainer.train(**options)
    logs = [log for log in trainer.state.log_history if "loss" in log][-len(gradients) :]
    return [log | {"gradient": value} for log, value in zip(logs, gradients, strict=True)]


def assert_same_updates(actual, expected, names=None):
    """Compare the gradients, and the logged values `names`, by default all."""
    assert len(actual) == len(expected) > 0
    for log, expected_log in zip(actual, expected, strict=True):
        scale = float(expected_log["gradient"].abs().max())
        assert scale > 1e-4
        torch.testing.assert_close(
            log["gradient"], expected_log["gradient"], rtol=0, atol=1e-5 * max(scale, 1)
        )
        keys = names or expected_log.keys() - {"gradient", "epoch"}
        expected_values = {key: expected_log[key] for key in keys}
        assert {key: log[key] for key in keys} == pytest.approx(expected_values, rel=1e-5, abs=1e-5)


def make_base_trainer(directory, task, index_batches, **options):
    """Return the library's own trainer, which tokenizes and collates the given batches of texts."""
    records = [make_records()[index] for batch in index_batches for index in batch]
    columns = {"prompt": "prompt", "chosen": "chosen", "label": "label"}
    trainer_class = CrossEncoderTrainer
    if task == "reward":
        columns = {
            "prompt": "prompt",
            "chosen": "chosen",
            "rejected": "rejected",
            "margin": "score",
        }
        trainer_class = RewardTrainer
    if task == "kto":
        columns = {"prompt": "prompt", "completion": "chosen", "label": "label"}
        trainer_class = KTOTrainer
    if task != "cross_encoder":
        for record in records:
            record.update({name: f"{record[name]} </s>" for name in ("chosen", "rejected")})
    table = Dataset.from_dict({k: [record[v] for record in records] for k, v in columns.items()})
    batch_size = len(index_batches[0])
    options |= {"per_device_train_batch_size": batch_size}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Dataset, "shuffle", lambda dataset, **_: dataset)
        trainer = make_trainer(directory, task, table, trainer_class, **options)
    rows = list(trainer.train_dataset)
    starts = range(0, len(rows), batch_size)
    batches = [trainer.data_collator(rows[start : start + batch_size]) for start in starts]
    trainer.get_train_dataloader = lambda: batches
    return trainer


def check_parity(directory, task, options):
    def open_batches():
        return open_dataset(directory, task, batch_size=4, bucket=False)

    index_batches = [batch.indices.tolist() for batch in open_batches()]
    options = options | {"max_steps": 3}
    expected = train(make_base_trainer(directory, task, index_batches, **options))
    actual = train(make_trainer(directory, task, open_batches(), **options))
    assert_same_updates(actual, expected)
    return actual


def look_up_rows(batch, has_scores):
    """Return the texts of a batch, and their scores, from the input records."""
    records = make_retrieval_records()
    rows = []
    for row, index in enumerate(batch.indices):
        record = records[index]
        candidates = record["pos"] + record["neg"]
        first_words = [int(text.split()[0]) for text in candidates]
        positions = []
        for key in [key for key in batch if key.endswith("input_ids")][1:]:
            ids = batch[key][row if "sample_mask" not in batch else 0]
            if "sample_mask" in batch:
                ids = ids[batch[key.replace("input_ids", "cu_seq_lens_q")][row] :]
            positions.append(first_words.index(ids[1]))
        values = {"query": record["query"]}
        values |= {f"text_{n}": candidates[position] for n, position in enumerate(positions)}
        if has_scores:
            scores = record["pos_scores"] + record["neg_scores"]
            values["label"] = [scores[position] for position in positions]
        rows.append(values)
    return rows


def check_retrieval_parity(directory, open_batches, loss):
    """Compare one epoch with the base trainer on the drawn texts. Return those, by batch."""
    has_scores = loss is not MultipleNegativesRankingLoss
    row_batches = [look_up_rows(batch, has_scores) for batch in open_batches()]
    options = {"loss": loss, "max_steps": len(row_batches)}
    table = Dataset.from_list(row_batches[0])
    base = make_trainer(directory, "retrieval", table, SentenceTransformerTrainer, **options)
    base.get_train_dataloader = lambda: [base.data_collator(rows) for rows in row_batches]
    expected = train(base)
    actual = train(make_trainer(directory, "retrieval", open_batches(), **options))
    assert_same_updates(actual, expected, ["loss"])
    return row_batches


def check_gathered_negatives(directory):
    """Compare a padding-free step with one padded batch that has the samples of all ranks."""

    def open_batches(**options):
        layout = {"padding_free": True}
        options |= {"max_tokens": 40, "drop_last": True}
        return open_dataset(directory, "bi_encoder", layout=layout, **options)

    rank_count = int(os.environ["WORLD_SIZE"])
    ranks = [open_batches(rank=rank, world_size=rank_count) for rank in range(rank_count)]
    steps = list(zip(*ranks, strict=True))
    assert rank_count == 1 or any(len({len(batch.indices) for batch in step}) > 1 for step in steps)
    directions = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
    make_loss = partial(MultipleNegativesRankingLoss, directions=directions)
    model = SentenceTransformer(str(directory / "bert-1"))
    expected = []
    for step in steps:
        records = [make_records()[index] for batch in step for index in batch.indices]
        texts = [[record[name] for record in records] for name in ("prompt", "chosen")]
        model.zero_grad()
        loss = make_loss(model)(list(map(model.preprocess, texts)), None)
        loss.backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        expected.append({"loss": loss.item(), "gradient": torch.cat(gradients)})
    options = {"max_steps": len(steps), "learning_rate": 0}
    options["loss"] = partial(make_loss, gather_across_devices=True)
    actual = train(make_trainer(directory, "bi_encoder", open_batches(), **options))
    assert_same_updates(actual, expected, ["loss"])


def make_resumable_trainer(directory, task, **options):
    """Its run has fillers and unequal batches, and its second epoch follows the checkpoint."""
    dataset = open_dataset(directory, task, batch_size=5, bucket=False)
    options |= {"max_steps": 5, "optim": "adamw_torch", "output_dir": str(directory / task)}
    return make_trainer(directory, task, dataset, **options)


def get_expected_path(directory, task):
    return directory / f"{task}-{os.environ['RANK']}.pt"


def train_until_killed(directory, tasks):
    """End each task's run by SIGKILL, one update after its checkpoint.

    Each run starts the next from its callback, so that one signal ends them all.
    """
    if not tasks:
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    class Interrupter(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 3:
                train_until_killed(directory, tasks[1:])

    trainer = make_resumable_trainer(directory, tasks[0], save_strategy="steps", save_steps=2)
    trainer.add_callback(Interrupter())
    trainer.train()


def check_resume(directory, task):
    expected = torch.load(get_expected_path(directory, task))[2:]
    actual = train(make_resumable_trainer(directory, task), resume_from_checkpoint=True)
    assert_same_updates(actual, expected, ["loss"])
    assert all(
        torch.equal(a["gradient"], b["gradient"]) for a, b in zip(actual, expected, strict=True)
    )


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if sys.argv[2] == "resume":
        for task in RESUMED_TASKS:
            check_resume(directory, task)
    else:
        for task, options in CASES:
            check_parity(directory, task, options)
        open_batches = partial(open_dataset, directory, "retrieval", batch_size=6)
        for loss in (DistillKLDivLoss, MarginMSELoss):
            check_retrieval_parity(directory, open_batches, loss)
        check_gathered_negatives(directory)
        for task in RESUMED_TASKS:
            updates = train(make_resumable_trainer(directory, task))
            torch.save(updates, get_expected_path(directory, task))
        train_until_killed(directory, RESUMED_TASKS)
