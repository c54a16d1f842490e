"""The four workloads: their tokenizers, limits and models. The weights are random."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    tokenizer: str
    max_length: int
    max_tokens: int
    peers: tuple[str, ...]  # the keys of `peers.PEERS`


WORKLOADS = {
    "seq2seq": Workload("google-t5/t5-small", 256, 4096, ("group_by_length",)),
    "bi_encoder": Workload(
        "sentence-transformers/all-MiniLM-L6-v2", 256, 4096, ("sentence_transformers",)
    ),
    "sft": Workload(_CHAT_TOKENIZER, 2048, 4096, ("trl_packing", "trl_packing_flash")),
    "dpo": Workload(_CHAT_TOKENIZER, 2048, 8192, ("trl_dpo",)),
}


def get_workload(name: str, is_tiny: bool) -> Workload:
    if is_tiny:
        return replace(WORKLOADS[name], max_length=256, max_tokens=1024)
    return WORKLOADS[name]


def build_model(name: str, tokenizer: Any, is_tiny: bool) -> Any:
    """Return a Marian of 61M parameters, a BERT of MiniLM's size, or a Llama of 113M."""
    torch.manual_seed(0)
    divisor = 8 if is_tiny else 1
    layer_count = 1 if is_tiny else 6
    vocabulary = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if name == "seq2seq":
        side = {"layers": layer_count, "attention_heads": 8 // divisor, "ffn_dim": 2048 // divisor}
        sizes = {f"{role}_{key}": side[key] for role in ("encoder", "decoder") for key in side}
        # Matrix products are fastest on such a multiple.
        vocabulary["vocab_size"] += -len(tokenizer) % 64
        config = transformers.MarianConfig(
            d_model=512 // divisor,
            max_position_embeddings=512,
            activation_function="swish",
            scale_embedding=True,
            decoder_start_token_id=tokenizer.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
            forced_eos_token_id=tokenizer.eos_token_id,
            **sizes,
            **vocabulary,
        )
        return transformers.MarianMTModel(config)
    if name == "bi_encoder":
        config = transformers.BertConfig(
            hidden_size=384 // divisor,
            intermediate_size=1536 // divisor,
            num_hidden_layers=layer_count,
            num_attention_heads=3 if is_tiny else 12,
            **vocabulary,
        )
        return transformers.BertModel(config)
    config = transformers.LlamaConfig(
        hidden_size=768 // divisor,
        intermediate_size=2048 // divisor,
        num_hidden_layers=2 * layer_count,
        num_attention_heads=3 if is_tiny else 12,
        num_key_value_heads=1 if is_tiny else 4,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **vocabulary,
    )
    return transformers.LlamaForCausalLM(config)


def wrap_encoder(model: Any, tokenizer: Any, directory: Path) -> SentenceTransformer:
    """Return `model` with mean pooling."""
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    encoder = SentenceTransformer(str(directory))
    encoder.max_seq_length = WORKLOADS["bi_encoder"].max_length
    return encoder
