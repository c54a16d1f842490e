"""The trainers that users have without shardstream, each set up for speed."""

from typing import Any

import datasets
import torch
import transformers
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch.nn.attention.varlen import varlen_attn
from transformers.masking_utils import flash_attention_mask
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tools.training_speed.settings import Settings

# With CUDA graphs, each shape is recorded once, so widths are rounded up to give few shapes.
_GRAPH_WIDTH_MULTIPLE = 16


def count_real_tokens(batch: Any) -> int:
    """Return the tokens of a peer's batch that are not padding."""
    if "cu_seq_lens_q" in batch:
        # Every sample has a label, so the segments without one are padding.
        segments = batch["seq_idx"]
        return int(torch.isin(segments, segments[batch["labels"] != -100]).sum())
    count = sum(int(batch[key].sum()) for key in batch if key.endswith("attention_mask"))
    if "decoder_input_ids" in batch:
        count += int((batch["labels"] != -100).sum())
    return count


def _load_table(settings: Settings) -> datasets.Dataset:
    return datasets.load_from_disk(settings.data_directory / "table", keep_in_memory=True)


def _get_arguments(settings: Settings, batch_size: int) -> dict[str, Any]:
    # cuDNN attention plans anew for each shape, which costs several steps' time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return settings.get_training_arguments() | {
        "per_device_train_batch_size": batch_size,
        "dataloader_drop_last": True,
        "dataloader_num_workers": 4 if torch.cuda.is_available() else 0,
        "dataloader_persistent_workers": torch.cuda.is_available(),
    }


def build_group_by_length(settings: Settings, batch_size: int) -> Any:
    model = settings.build_model()
    arguments = _get_arguments(settings, batch_size)
    args = transformers.TrainingArguments(train_sampling_strategy="group_by_length", **arguments)
    multiple = _GRAPH_WIDTH_MULTIPLE if settings.mode == "graphs" else 8
    collator = transformers.DataCollatorForSeq2Seq(
        settings.tokenizer, model, pad_to_multiple_of=multiple
    )
    return transformers.Trainer(model, args, collator, _load_table(settings))


def build_sentence_transformers(settings: Settings, batch_size: int) -> Any:
    model = settings.build_model()
    if settings.mode == "graphs":
        model[0].processing_kwargs = {"text": {"pad_to_multiple_of": _GRAPH_WIDTH_MULTIPLE}}
    args = SentenceTransformerTrainingArguments(**_get_arguments(settings, batch_size))
    loss = MultipleNegativesRankingLoss(model)
    return SentenceTransformerTrainer(model, args, _load_table(settings), loss=loss)


def build_trl_packing(settings: Settings, batch_size: int, attention: str = "sdpa") -> Any:
    """TRL's best-fit packing, which is also padding-free, in rows of one length."""
    model = settings.build_model()
    model.set_attn_implementation(attention)
    args = SFTConfig(
        packing=True,
        max_length=settings.max_tokens,
        pad_to_multiple_of=settings.max_tokens,
        **_get_arguments(settings, 1),
    )
    table = _load_table(settings).remove_columns("length")
    return SFTTrainer(model, args, train_dataset=table, processing_class=settings.tokenizer)


def build_trl_packing_flash(settings: Settings, batch_size: int) -> Any:
    """The same with FlashAttention's kernel, in the copy that ships with torch."""
    transformers.AttentionInterface.register("varlen", _attend_within_segments)
    transformers.AttentionMaskInterface.register("varlen", flash_attention_mask)
    return build_trl_packing(settings, batch_size, "varlen")


def _attend_within_segments(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **keywords: Any
) -> tuple[torch.Tensor, None]:
    inputs = [tensor[0].transpose(0, 1).bfloat16() for tensor in (query, key, value)]
    bounds = keywords["cu_seq_lens_q"]
    # A constant bound, since each new value would be compiled and recorded anew.
    max_length = 1024 if keywords["max_length_q"] <= 1024 else query.shape[2]
    output = varlen_attn(
        *inputs, bounds, bounds, max_length, max_length, window_size=(-1, 0), enable_gqa=True
    )
    return output[None], None


class _PretokenizedDPOTrainer(DPOTrainer):
    """Takes the ids that shardstream trains on, and groups them by the column `length`."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


def build_trl_dpo(settings: Settings, batch_size: int) -> Any:
    args = DPOConfig(
        max_length=settings.max_length,
        train_sampling_strategy="group_by_length",
        remove_unused_columns=False,
        pad_to_multiple_of=128 if settings.mode == "graphs" else 8,
        **_get_arguments(settings, batch_size),
    )
    return _PretokenizedDPOTrainer(
        settings.build_model(),
        settings.build_model(),
        args,
        train_dataset=_load_table(settings),
        processing_class=settings.tokenizer,
    )


PEERS = {
    "group_by_length": build_group_by_length,
    "sentence_transformers": build_sentence_transformers,
    "trl_packing": build_trl_packing,
    "trl_packing_flash": build_trl_packing_flash,
    "trl_dpo": build_trl_dpo,
}
