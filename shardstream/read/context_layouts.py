"""Derives from a layout how samples get their context, and the layout that then batches them."""

from collections.abc import Sequence
from dataclasses import replace

from shardstream.augment.base import Augment
from shardstream.batch.collator import Collator
from shardstream.batch.context import ContextFormat
from shardstream.batch.layout import Layout
from shardstream.batch.template import Part, combine_limits, get_sequence_field
from shardstream.errors import OptionError, format_option
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, Field, Schema
from shardstream.layouts.causal import Causal
from shardstream.layouts.seq2seq import Seq2Seq
from shardstream.plan.options import NO_LIMIT, BatchingConfig
from shardstream.read.context import ContextView
from shardstream.read.documents import count_previous_sentences
from shardstream.read.fields import StoredTokenizers
from shardstream.read.holdout import Member
from shardstream.sources.view import View


def check_supports_context(layout: Layout | None, options: BatchingConfig) -> Seq2Seq | Causal:
    """Return `layout`, or raise if it could not keep context apart from the sample's own ids."""
    # A subclass with other rows may give the fields any meaning.
    has_known_rows = getattr(type(layout), "templates", None) in (
        Seq2Seq.templates,
        Causal.templates,
    )
    if not (isinstance(layout, Seq2Seq | Causal) and has_known_rows):
        name = type(layout).__name__ if layout else "single samples"
        raise OptionError(
            f"A Source with a context needs batches of Seq2Seq or Causal, got {name}. Pass one of "
            "those layouts, and max_tokens or batch_size, or omit the context."
        )
    if options.too_long == "split" or getattr(layout, "pack", False) == "concatenate":
        raise OptionError(
            'too_long="split" and pack="concatenate" divide samples between rows, which would '
            "separate a sample from its context. Omit that option, or the context."
        )
    return layout


def create_context_view(
    member: Member,
    view: View,
    layout: Seq2Seq | Causal,
    options: BatchingConfig,
    tokenizers: StoredTokenizers,
    augment: Augment | None,
) -> tuple[ContextView, Layout]:
    """Return `view`, which is derived from `member`, with its context, and the layout to read it.

    A member without a context gets the same fields, so that one layout reads all members.
    """
    collator = Collator(layout, [view.schema], options)
    resolved = collator.layout
    assert isinstance(resolved, Seq2Seq | Causal)
    copies_fields = augment and augment.get_copied_fields(view.schema)
    if copies_fields and (member.documents or isinstance(layout, Causal)):
        raise OptionError(
            "SpanCorruption makes pairs from single texts, so it needs a source without a "
            "context. If another source has one, it also needs the layout Seq2Seq."
        )
    templates = [template for template in collator.templates[0].values() if not template.is_mask]
    names = [name for template in templates for name in template.fields]
    input_fields = [get_sequence_field(view.schema, name) for name in names]
    limits = []
    for template in templates:
        max_length = combine_limits(template.max_length, collator.options.max_length)
        if max_length < NO_LIMIT:
            limits.append(template.term._replace(max_length=max_length))

    outputs: dict[str, tuple[Part, ...]]
    context_layout: Layout
    if isinstance(resolved, Causal):
        # The response's context lies between two parts that are not learned either, so the row
        # becomes one field with a mask.
        outputs = {INPUT_IDS: templates[0].parts}
        learned_output: str | None = INPUT_IDS
        fields = [replace(input_fields[-1], name=INPUT_IDS, prefix=(), suffix=(), tag=())]
        context_layout = replace(
            resolved, prompt=None, response=INPUT_IDS, mask=LOSS_MASK, separator=None
        )
    else:
        outputs = {name: (name,) for name in names}
        learned_output = resolved.target
        fields = list(dict.fromkeys(input_fields))
        context_layout = _mask_target(resolved)
    if learned_output:
        fields.append(Field(LOSS_MASK, "tokens"))

    separators: dict[str, tuple[int, ...]] = dict.fromkeys(names, ())
    if member.documents:
        separator = member.documents.context.separator
        for field in input_fields:
            separators[field.name] = _resolve_separator(separator, field, tokenizers)
    context_format = ContextFormat(
        outputs, separators, tuple(limits), learned_output, resolved.mask or None
    )
    max_counts = count_previous_sentences(member, view)
    schema = _build_schema(view.schema, fields)
    context_view = ContextView.from_view(view, schema, context_format, max_counts, bool(augment))
    return context_view, context_layout


def _mask_target(layout: Seq2Seq) -> Seq2Seq:
    if not layout.target:
        return layout
    if layout.decoder_start_id is None:
        # A model would shift the labels to get its decoder's input, and lose the context.
        raise OptionError(
            "The decoder must read the target's context, which has no labels, so batches need "
            "decoder_input_ids. Pass "
            "layout=Seq2Seq(decoder_start_id=model.config.decoder_start_token_id)."
        )
    return replace(layout, mask=LOSS_MASK)


def _build_schema(schema: Schema, output_fields: Sequence[Field]) -> Schema:
    """Return `schema` with `output_fields` instead of its sequences."""
    fields = {field.name: field for field in schema.fields if field not in schema.sequence_fields}
    fields |= {field.name: replace(field, is_added=False) for field in output_fields}
    return replace(schema, fields=tuple(fields.values()))


def _resolve_separator(
    separator: str | int | Sequence[int], field: Field, tokenizers: StoredTokenizers
) -> tuple[int, ...]:
    """Return the ids of `Context.separator` in `field`."""
    if not isinstance(separator, str):
        assert isinstance(separator, tuple)  # `Context` has converted it
        return separator
    if not field.tokenizer:
        raise OptionError(
            f"separator={separator!r} is text, and the data holds no tokenizer for {field.name!r}. "
            "Give the separator as ids."
        )
    tokenizer = tokenizers.load_for_field(field)
    token_id = tokenizer.get_token_id(separator)
    if token_id is not None:
        return (token_id,)
    # A byte-level tokenizer lists a token such as "\n" in another spelling.
    ids = tokenizer.encode_with_special_tokens(separator)
    if len(ids) == 1 and tokenizer.decode(ids) == separator:
        return tuple(ids)
    option = format_option("added_special_tokens", flag="--add-special-token")
    raise OptionError(
        f"separator={separator!r} is not a token of {tokenizer.name}. Write the dataset with "
        f"{option}, or give another token, or ids."
    )
