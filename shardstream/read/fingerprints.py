"""The text by which a state identifies a layout or a field.

Stored states hold this text or its digest, so the tables here must never change. They do not
depend on the names of classes. A keyword that they do not list appears only where it differs from
its default, so adding one breaks no state.
"""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from shardstream.batch.layout import Layout
from shardstream.format.schema import Field
from shardstream.layouts.bi_encoder import BiEncoder
from shardstream.layouts.causal import Causal
from shardstream.layouts.fields import Fields
from shardstream.layouts.pair import Pair
from shardstream.layouts.preference import Preference
from shardstream.layouts.prompt import Prompt
from shardstream.layouts.seq2seq import Seq2Seq


class _Record(NamedTuple):
    name: str
    keywords: str  # space-separated: those that always appear, in their order


_PADDING = "padding padding_side pad_to_multiple_of shapes rows_multiple_of"
_RECORDS: Mapping[type, _Record] = {
    Layout: _Record("Layout", _PADDING),
    Seq2Seq: _Record(
        "Seq2Seq",
        f"{_PADDING} source target decoder_start_id lengths keep max_source_length "
        "max_target_length",
    ),
    Pair: _Record(
        "Pair",
        f"{_PADDING} first second label truncation template token_type_ids special_tokens_mask "
        "length",
    ),
    BiEncoder: _Record("BiEncoder", f"{_PADDING} first second label negatives no_duplicates"),
    Causal: _Record("Causal", f"{_PADDING} prompt response mask separator pack keep"),
    Preference: _Record("Preference", f"{_PADDING} prompt chosen rejected max_prompt_length keep"),
    Prompt: _Record("Prompt", f"{_PADDING} prompt separator keep"),
    Fields: _Record("Fields", f"{_PADDING} by only"),
    Field: _Record(
        "Field", "name kind dtype shape pad_id eos_id unk_id prefix suffix tag tokenizer labels"
    ),
}
# The keywords that state version 2 added. Its text lacks these substrings wherever they occur.
_OMITTED_ARGUMENTS = (
    *("rows_multiple_of=1", "keep=()", "max_source_length=None", "max_target_length=None"),
    *("channels_first=False", "negatives=None", "no_duplicates=True", "'no_duplicates': True"),
)


def get_layout_name(layout: Layout | None) -> str:
    """Return the recorded name of a built-in layout, or else the name of the user's class."""
    record = _RECORDS.get(type(layout))
    if record:
        return record.name
    return type(layout).__name__


def format_value(value: Any) -> str:
    """Return a layout or a `Field` as `Name(keyword=value, ...)`."""
    value_class = type(value)
    base = next(parent for parent in value_class.__mro__ if parent in _RECORDS)
    record = _RECORDS[base]
    if value_class is not base and not hasattr(value_class.__repr__, "__wrapped__"):
        # The user wrote this `__repr__`: the one that `dataclass` generates is a wrapper.
        return repr(value)
    keywords = record.keywords.split()
    built_in_keywords = {field.name for field in fields(base)}
    for field in fields(value):
        if field.name in keywords or not field.repr:
            continue
        default = field.default
        if field.default_factory is not MISSING:
            default = field.default_factory()
        # The keywords of a user's subclass always appear, as in the `repr` of a dataclass.
        if field.name not in built_in_keywords or getattr(value, field.name) != default:
            keywords.append(field.name)
    name = value_class.__qualname__
    if value_class is base:
        name = record.name
    arguments = ", ".join(f"{keyword}={getattr(value, keyword)!r}" for keyword in keywords)
    return f"{name}({arguments})"


def format_batching(layout: Layout, options: Mapping[str, Any]) -> str:
    """Return the layout and the options of a stream's `bucket` stage."""
    # A function in a layout has another address in each process.
    text = re.sub(r" at 0x\w+", "", f"[{format_value(layout)}, {options!r}]")
    for keyword in _OMITTED_ARGUMENTS:
        text = text.replace(f", {keyword}", "")
    return text
