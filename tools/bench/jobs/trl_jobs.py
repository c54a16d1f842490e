"""TRL's own preparation, which its trainers run when they are made."""

from importlib.util import find_spec
from pathlib import Path

import datasets
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, pack_dataset

from tools.bench.jobs import Figures, measure_rate

datasets.disable_progress_bars()


def read_first_batch(
    file: str, template: str | None, layout: str, tokenizer: str, pairs: int, out: str
) -> Figures:
    """What it takes to make a trainer on tokenized data is measured, and left out."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    models = [
        LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes))
        for _ in range(3)
    ]
    options = {"use_cpu": True, "bf16": False, "max_length": 2048}
    tokenized_data = datasets.Dataset.from_dict({"input_ids": [[1]], "labels": [[1]]})
    loaded_tokenizer = AutoTokenizer.from_pretrained(tokenizer)

    def set_up() -> None:
        SFTTrainer(
            models[2], SFTConfig(out, **options), None, tokenized_data, None, loaded_tokenizer
        ).get_train_dataloader()

    def prepare() -> None:
        processor = AutoTokenizer.from_pretrained(tokenizer)
        if template:
            directory = Path(find_spec("trl").origin).parent / "chat_templates"
            processor.chat_template = (directory / f"{template}.jinja").read_text()
        data = datasets.Dataset.from_json(file, cache_dir=f"{out}/cache")
        trainer_options = {"train_dataset": data, "processing_class": processor}
        if layout == "preference":
            trainer = DPOTrainer(*models[:2], DPOConfig(out, **options), **trainer_options)
        else:
            trainer = SFTTrainer(
                models[0], SFTConfig(out, assistant_only_loss=True, **options), **trainer_options
            )
        next(iter(trainer.get_train_dataloader()))

    set_up()
    return {
        "rate": pairs / (1 / measure_rate(prepare, 1)["rate"] - 1 / measure_rate(set_up, 1)["rate"])
    }


def count_packed_rows(lengths: list[int], width: int) -> Figures:
    samples = datasets.Dataset.from_dict({"input_ids": [[0] * length for length in lengths]})
    return {"rows": len(pack_dataset(samples, width, "bfd"))}
