"""The model that the framework examples train."""

from transformers import T5Config, T5ForConditionalGeneration


def tiny_t5(vocabulary=32_128):
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    return T5ForConditionalGeneration(
        T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **sizes)
    )
