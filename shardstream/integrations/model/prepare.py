"""`prepare_model`: checks that a model fits a dataset, and adapts it in place."""

from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from shardstream.errors import OptionError
from shardstream.integrations.model.attention import disable_cudnn_attention
from shardstream.integrations.model.chat_template import apply_chat_template
from shardstream.integrations.model.description import DataDescription, describe_dataset
from shardstream.integrations.model.embedding import adapt_embedding_inputs
from shardstream.integrations.model.padding_free import adapt_to_segments
from shardstream.integrations.model.vocabulary import (
    check_embedding_size,
    load_model_tokenizer,
    match_vocabulary,
)
from shardstream.sources.classes import check_labels


def prepare_model(model: torch.nn.Module, dataset: Any, tokenizer: Any = None) -> None:
    """Check that a model fits a dataset, and adapt the model and its tokenizer in place.

    Call it for the training set, and then for each validation set. Repeating a call changes
    nothing. If the dataset is packed or padding-free, `model(**batch)` then takes its batches and
    gives the results of padded ones. The model also stops using cuDNN attention, which is slow on
    batches of varying shapes.

    Args:
        model: A transformers or sentence-transformers model, or a module that wraps one, such as
            DDP, a compiled model or a PEFT model.
        dataset: A `ShardDataset`, `RandomAccessDataset`, `Stream` or `Loader`.
        tokenizer: The transformers tokenizer or processor that is saved with the model. It gets
            the data's chat template and added tokens. By default, the data is compared with the
            tokenizer of the model's checkpoint, if that has one.

    Raises:
        OptionError: The vocabularies, chat templates or class ids differ, or the model would
            compute packed or padding-free batches wrongly.
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    data = describe_dataset(dataset)
    model = _unwrap_model(model)
    pretrained = next(
        (module for module in model.modules() if isinstance(module, PreTrainedModel)), None
    )
    if tokenizer is None:
        tokenizer = getattr(model, "tokenizer", None)  # a SentenceTransformer has its own
    is_saved = tokenizer is not None
    if pretrained is not None and data.tokenizers and not is_saved:
        tokenizer = load_model_tokenizer(pretrained)

    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if not hasattr(text_tokenizer, "convert_ids_to_tokens"):  # such as a feature extractor
        tokenizer = None
        text_tokenizer = None
    if text_tokenizer is not None:
        match_vocabulary(text_tokenizer, data, pretrained)
    if pretrained is not None:
        check_embedding_size(pretrained, data)
    adapt_to_segments(model, data)
    if pretrained is not None:
        _match_classes(pretrained, data)
    apply_chat_template(pretrained, tokenizer, data, is_saved)
    adapt_embedding_inputs(model, text_tokenizer, data)
    has_varying_shapes = data.batch_shape is None or data.batch_shape.has_row_per_sample
    disable_cudnn_attention(model, has_varying_shapes)


def _unwrap_model(model: Any) -> Any:
    """Remove DDP and compilation, so that running the model needs no collective or compiler."""
    while True:
        if isinstance(model, DistributedDataParallel | DataParallel):
            model = model.module
            continue
        # `torch.compile` keeps the original model as this child.
        original = dict(model.named_children()).get("_orig_mod")
        if original is None:
            return model
        model = original


def _match_classes(model: Any, data: DataDescription) -> None:
    """Compare a classifier's `id2label` with the data's classes, and replace its placeholders."""
    config = model.config
    is_classifier = any("Classification" in base.__name__ for base in type(model).__mro__)
    if not (data.labels and is_classifier) or config.num_labels == 1:
        return
    if len(data.labels) > config.num_labels:
        raise OptionError(
            f"The dataset has {len(data.labels)} classes, but {type(model).__name__} has "
            f"num_labels={config.num_labels}. Load it with num_labels={len(data.labels)}."
        )
    id2label = dict(config.id2label)
    for class_id, name in enumerate(data.labels):
        if id2label[class_id] == f"LABEL_{class_id}":
            id2label[class_id] = name
    try:
        check_labels(data.labels, id2label)
    except OptionError as error:
        raise OptionError(
            f"The classes differ from the model's config.id2label. {error} To train the model on "
            "new classes, load it with id2label=dict(enumerate(dataset.labels))."
        ) from None
    if id2label != config.id2label:
        config.id2label = id2label
        config.label2id = {name: class_id for class_id, name in id2label.items()}
