"""A BPE tokenizer that loads in milliseconds, for tests that open many datasets."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers


def save_tiny_tokenizer(file, texts, is_byte_level=False):
    """Train on `texts`, and return the tokenizer. It has `<sep>`, and ends each text in `</s>`."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    special_tokens = ["<pad>", "</s>", "<unk>", "<sep>"]
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save(str(file))
    return tokenizer
