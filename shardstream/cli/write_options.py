"""Conversion of the flags of `shardstream write` to the options of `Writer`.

This module only parses text and rejects contradictory flags. Defaults and all other checks belong
to the option classes, so that both interfaces behave alike.
"""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardstream.cli import corpus_options as corpus_
from shardstream.cli.arguments import RepeatedValues
from shardstream.cli.corpus_options import Flags
from shardstream.errors import InputError, OptionError
from shardstream.format.schema import (
    INPUT_IDS,
    LABEL,
    LOSS_MASK,
    SOURCE,
    TARGET,
    find_sides,
    is_negative,
)
lazy from shardstream.encode.filters import Filters
lazy from shardstream.format.manifest import MANIFEST
lazy from shardstream.ingest.corpus import Corpus
lazy from shardstream.ingest.lines import read_all_lines
lazy from shardstream.storage.opening import Storage
lazy from shardstream.storage.shards import Snapshot
lazy from shardstream.text.chat import Chat
lazy from shardstream.text.loading import has_chat_template
lazy from shardstream.text.tokenization import Tokenization
lazy from shardstream.text.vocabulary import Vocabulary, is_vocabulary


def build_writer_options(flags: Flags, corpus: Corpus) -> dict[str, Any]:
    """Return the keywords of a `Writer` for `corpus`, except `processes` and `executor`."""
    chat = _build_chat(flags)
    # The columns may be readable as chats or as pairs, so this must precede field inference.
    corpus.set_chat_preference(partial(_accepts_chats, flags["tokenizer"] or (), bool(chat)))
    field_names = corpus.infer_field_names() or [SOURCE, TARGET]
    rewrites_chats = corpus.has_kept_chats and bool(flags["tokenizer"])
    has_chats = bool(chat) or corpus.has_chats or rewrites_chats
    if has_chats:
        # A chat template renders all turns into one token field.
        field_names = [INPUT_IDS]
    side_names = _find_sides(corpus, field_names)
    field_flags = _FieldFlags(flags, field_names, side_names)
    tokenizations = _build_tokenizations(flags, field_flags)
    # A side that has no tokenizer must already hold ids.
    corpus.required_id_fields = [
        name
        for name in side_names
        if name not in tokenizations and (name in (SOURCE, TARGET) or not tokenizations)
    ]
    if has_chats and not tokenizations:
        raise OptionError("Chats need --tokenizer NAME, of a model that has a chat template.")
    if flags["seed"] is not None and not flags["shuffle"]:
        raise OptionError("--seed requires --shuffle.")
    return {
        "mode": _select_mode(flags),
        "tokenizer": tokenizations,
        "pad_id": field_flags.parse_ids("pad_id") or None,
        "eos_id": field_flags.parse_ids("eos_id") or None,
        "filters": _build_filters(flags),
        "rejected": flags["rejected"],
        "keep_text": flags["keep_text"] or (),
        "separator": corpus_.unescape_whitespace(flags["separator"]),
        "chat": chat or has_chats,
        "shuffle": flags["shuffle"],
        "seed": flags["seed"] or 0,
    }


def _select_mode(flags: Flags) -> str:
    if flags["append"] and flags["overwrite"]:
        raise OptionError("Pass --append or --overwrite, not both.")
    if flags["append"]:
        return "append"
    if flags["overwrite"]:
        return "overwrite"
    return "create"


def _build_filters(flags: Flags) -> Filters:
    """Build `Filters` from the flags of the same name, and from those that need conversion."""
    names = (field.name for field in dataclasses.fields(Filters))
    options = {name: flags[name] for name in names if name in flags}
    options["empty"] = not flags["keep_empty"]
    options["copies"] = flags["drop_copies"]
    options["exclude"] = flags["exclude"] or None
    options["where"] = _join_conditions(flags["where"])
    options["near_duplicates"] = flags["dedup_near"]
    options["duplicates"] = flags["dedup"]
    if flags["dedup_on"]:
        if flags["dedup"]:
            raise OptionError("Pass --dedup or --dedup-on, not both.")
        options["duplicates"] = tuple(name.strip() for name in flags["dedup_on"].split(","))
    if flags["keep"]:
        options["keep"] = corpus_.import_function(flags["keep"], "--keep")
    return Filters(**options)


def _join_conditions(conditions: RepeatedValues) -> str | None:
    if not conditions:
        return None
    if len(conditions) == 1:
        return conditions[0]
    # The parentheses keep an `or` inside one condition from binding across conditions.
    return " and ".join(f"({condition})" for condition in conditions)


def _build_chat(flags: Flags) -> Chat | None:
    """Return the options for conversations, or None if no flag sets one."""
    texts = corpus_.parse_assignments(flags["template_option"], "--template-option", "VALUE")
    if not (flags["chat_template"] or texts or flags["learn"] or flags["split_turns"]):
        return None
    options = {name: _parse_template_value(text) for name, text in texts.items()}
    return Chat(
        flags["chat_template"],
        options=options,
        learn=flags["learn"],
        split_turns=flags["split_turns"],
    )


def _parse_template_value(text: str) -> Any:
    """Parse `text` as a boolean or as JSON, or else return it unchanged."""
    # JSON rejects "False", and a template would treat that string as true.
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text


def _accepts_chats(tokenizers: Sequence[str], has_chat_options: bool) -> bool:
    """Return whether a flag asks for chats, or all fields share a tokenizer with a template."""
    is_shared = len(tokenizers) == 1 and "=" not in tokenizers[0]
    return has_chat_options or (is_shared and has_chat_template(tokenizers[0]))


@dataclasses.dataclass(frozen=True)
class _FieldFlags:
    """Parses the repeatable flags that take `[FIELD=]VALUE`."""

    flags: Flags
    field_names: Sequence[str]
    side_names: Sequence[str]

    def parse_values(self, option: str, default_names: Sequence[str] = ()) -> dict[str, str]:
        """Return the value of each field. A bare value is for `default_names`, else the sides.

        `FIELD=VALUE` overrides a bare value. A negative gets the target's value by default.
        """
        bare_values: dict[str, str] = {}
        named_values = {}
        for item in self.flags[option] or ():
            name, separator, value = item.partition("=")
            # A bare value, such as a prefix or a URL, may itself contain "=".
            if separator and name in self.field_names:
                named_values[name] = value
            elif bare_values:
                raise OptionError(
                    f"{item!r} is a second value for {corpus_.format_flag(option)}. "
                    f"Prefix each value with its field, as in {self.field_names[-1]}=VALUE."
                )
            else:
                bare_values = dict.fromkeys(default_names or self.side_names, item)
        # Negatives are scored against the same queries as targets, so they are encoded alike.
        if TARGET in named_values:
            negatives = filter(is_negative, self.field_names)
            bare_values |= dict.fromkeys(negatives, named_values[TARGET])
        return bare_values | named_values

    def parse_ids(self, option: str) -> dict[str, int]:
        """Return the token id that the flag `option` sets for each field."""
        values = self.parse_values(option)
        for value in values.values():
            if not value.isdecimal():
                raise OptionError(
                    f"{corpus_.format_flag(option)} takes an id, or FIELD=ID with a field in "
                    f"{self.field_names}, got {value!r}."
                )
        return {name: int(value) for name, value in values.items()}


def _find_sides(corpus: Corpus, field_names: Sequence[str]) -> list[str]:
    """Return the fields that a flag applies to when its value has no `FIELD=`."""
    if corpus.stored_input:
        # The input is a dataset, whose schema tells which columns hold tokens.
        source, columns = corpus.stored_input
        token_names = {field.name for field in source.members[0].schema.token_fields}
        field_names = [name for name in field_names if columns[name] in token_names] or field_names
    return [name for name in find_sides(field_names) if name != LOSS_MASK]


def _build_tokenizations(flags: Flags, field_flags: _FieldFlags) -> dict[str, Tokenization]:
    field_names = field_flags.field_names
    sources = field_flags.parse_values("tokenizer")
    dictionaries = field_flags.parse_values("dictionary")
    prefixed_name = SOURCE if SOURCE in field_names else field_names[0]
    field_options: dict[str, Mapping[str, Any]] = {
        "prefix": field_flags.parse_values("prefix", [prefixed_name]),
        "bos_id": field_flags.parse_ids("bos_id"),
        "unk_id": field_flags.parse_ids("unk_id"),
    }
    shared_options = {
        "src_lang": flags["src_lang"],
        "tgt_lang": flags["tgt_lang"],
        "control_tokens": flags["control_tokens"],
        "lowercase": flags["lowercase"],
        "added_tokens": flags["add_token"] or (),
        "split": corpus_.resolve_split(flags["split"]),
        "added_special_tokens": flags["add_special_token"] or (),
    }
    for option, value in (field_options | shared_options).items():
        if value and not (sources or dictionaries):
            raise OptionError(
                f"The option for {option} needs --tokenizer. Without one, ids are stored unchanged."
            )

    tokenizations = {}
    for name in field_names:
        if name not in sources and name not in dictionaries:
            continue
        options = {key: values[name] for key, values in field_options.items() if name in values}
        # Without --tokenizer, the dictionary is itself the tokenizer.
        if name in sources:
            options["dictionary"] = dictionaries.get(name)
        source = sources.get(name) or dictionaries[name]
        tokenizations[name] = Tokenization(source, **options, **shared_options)
    return tokenizations


def read_classes(labels: str | None) -> Sequence[str] | None:
    """Return the classes that `--labels` lists, or those of the file or dataset that it names."""
    if not labels:
        return None
    path = Path(labels)
    if "," in labels and not os.path.exists(labels):
        return [name.strip() for name in labels.split(",")]
    if "://" in labels or (path / MANIFEST).exists():
        label_field = Snapshot(Storage().open_directory(labels)).schema.get(LABEL)
        if label_field and not label_field.labels:
            # The dataset's labels are numeric, so it has no class names to reuse.
            return None
        classes = list(label_field.labels) if label_field else []
    elif path.exists() and is_vocabulary(path):
        classes = list(Vocabulary.load(path).get("labels", ()))
    else:
        classes = [line.strip() for line in read_all_lines(path)]
    if not classes:
        raise InputError(f"{labels} holds no class labels. List them: --labels a,b,c.")
    return classes
