"""Applying a `Source`'s `fields`, `prefixes` and `tags` to the schema of a view."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardstream.errors import OptionError, format_option, validate_int
from shardstream.format.schema import INPUT_IDS, LOSS_MASK, MAX_ID, SOURCE, TARGET, Field
from shardstream.sources.source import Tag
from shardstream.sources.view import MemberSource, View
from shardstream.text.roles import assign_role, get_task_ids
lazy from shardstream.text.stored import load_tokenizer

# Text such as "<2de>" or ">>de<<" is meant as one token, so it is never split into subwords.
_BRACKETED = re.compile(r"<\S+>|>>\S+<<")


class StoredTokenizers:
    """The tokenizers that the datasets of `views` store.

    Each is loaded at its first use, so reading alone needs no tokenizer library.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self._tokenizers_by_key: dict[str, Any] = {}
        self._tag_ids: dict[tuple[str | None, str], list[int]] = {}

    def load_for_field(self, field: Field) -> Any:
        """Return the tokenizer of `field`, or raise `OptionError` if it has none."""
        key = field.tokenizer
        if not key:
            raise OptionError(
                f"The data holds no tokenizer for {field.name!r}. Write the dataset with one."
            )
        if key not in self._tokenizers_by_key:
            self._tokenizers_by_key[key] = load_tokenizer(self._views, key)
        return self._tokenizers_by_key[key]

    def get_tag_ids(self, field: Field, text: str) -> list[int]:
        """Return the ids that a writer would give `text` as a prefix of `field`."""
        cache_key = (field.tokenizer, text)
        if cache_key in self._tag_ids:
            return self._tag_ids[cache_key]
        tokenizer = self.load_for_field(field)
        token_id = tokenizer.get_token_id(text)
        if token_id is None and _BRACKETED.fullmatch(text):
            ids = []
        elif token_id is not None and tokenizer.kind == "vocabulary":
            # A vocabulary's splitter is not stored, so encoding might split this token.
            ids = [token_id]
        else:
            ids = self._encode_tag(tokenizer, text.rstrip())
        if not ids or tokenizer.get_role_id("unk") in ids:
            raise OptionError(
                f"{text!r} is not a token of {tokenizer.name}. Write the datasets with "
                f"{format_option('added_special_tokens', flag='--add-special-token')}, or give "
                "the tag as ids."
            )
        self._tag_ids[cache_key] = ids
        return ids

    def _encode_tag(self, tokenizer: Any, text: str) -> list[int]:
        return list(tokenizer.encode_prefix(text))

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker loads only the tokenizers that it uses.
        return type(self), (self._views,)


def rename_fields(
    view: View, fields: Mapping[str, str | None], tokenizers: StoredTokenizers
) -> View:
    """Return `view` with renamed fields, each with the special tokens of its new role.

    `fields` maps each new name to the current one, or to None to remove the field.
    """
    schema = view.schema
    for new_name, old_name in fields.items():
        required_name = new_name if old_name is None else old_name
        if not (isinstance(new_name, str) and schema.get(required_name)):
            raise OptionError(
                f"fields has {new_name!r}: {old_name!r}, and {view.directory.name} holds "
                f'{schema.describe()}. Give the new name first, as in fields={{"src": "de"}}.'
            )
    added_names = {field.name for field in schema.fields if field.is_added}
    if fields.keys() <= added_names and not any(fields.values()):
        # This is no renaming, so a state from before the fields were added stays valid.
        return remove_fields(view, fields)
    # A field loses its old name, except for a side that is copied to the other side.
    sides = {SOURCE, TARGET}
    moved_names = {old for new, old in fields.items() if not {new, old} <= sides}
    old_names: dict[str, str | None] = {
        field.name: field.name for field in schema.fields if field.name not in moved_names
    }
    old_names.update(fields)

    new_fields = []
    for new_name, old_name in old_names.items():
        field = schema.get(old_name)
        if field:
            if new_name in fields:
                # A layout's defaults apply to a field that the user has named.
                field = replace(field, is_added=False)
            replaced_field = schema.get(new_name)
            new_fields.append(
                assign_role(field, new_name, replaced_field, tokenizers.load_for_field)
            )
    if not new_fields:
        raise OptionError(f"fields={fields} leaves no field of {view.directory.name}.")

    new_schema = replace(schema, fields=tuple(new_fields))
    if any(old_names.get(side) != side for side in sides):
        if schema.is_joined and sides <= set(fields.values()):
            raise OptionError(
                f"{view.directory.name} was written with a separator, so its sides are parts of "
                "one text, and cannot be swapped. Write it without one."
            )
        new_schema = replace(new_schema, is_joined=None)
    return view.rename(new_schema, {new: old for new, old in old_names.items() if old})


def remove_fields[M: MemberSource](member: M, names: Collection[str]) -> M:
    """Return `member` without the fields `names`."""
    if not names:
        return member
    fields = tuple(field for field in member.schema.fields if field.name not in names)
    return member.with_schema(replace(member.schema, fields=fields))


def replace_prefixes(view: View, prefixes: Mapping[str, str], tokenizers: StoredTokenizers) -> View:
    """Return `view` with the texts `prefixes`, by field name, instead of its stored prefixes."""
    schema = view.schema
    fields = {field.name: field for field in schema.fields}
    for name, text in prefixes.items():
        field = fields.get(name)
        if not field or field.kind != "tokens" or not isinstance(text, str):
            raise OptionError(
                f"prefixes has {name!r}: {text!r}, and {view.directory.name} holds "
                f'{schema.describe()}. Give text by token field, as in {{"src": "summarize: "}}.'
            )
        task_ids = get_task_ids(field, view.stored.schema, tokenizers.load_for_field)
        # A prefix consists of the tokenizer's template ids, the task ids and the tag.
        template_ids = field.prefix[: len(field.prefix) - len(task_ids) - len(field.tag)]
        # As a tag, the new prefix is recorded in states and left out by `decode`.
        tag = field.tag
        if text.strip():
            tag = (*tokenizers.get_tag_ids(field, text), *tag)
        fields[name] = replace(field, prefix=template_ids + tag, tag=tag)
    return view.with_schema(replace(schema, fields=tuple(fields.values())))


def add_tags(view: View, tags: Mapping[str, Tag], tokenizers: StoredTokenizers) -> View:
    """Return `view` with `tags`, by field name, appended to the prefixes of its fields."""
    schema = view.schema
    if tags.keys() - {field.name for field in schema.token_fields}:
        raise OptionError(
            f"The tags are {tags!r}, and {view.directory.name} holds {schema.describe()}. "
            'Give them by token field, as in tags={"src": "<2de>"}.'
        )

    tag_ids = {
        field.name: tuple(_resolve_tag(field, tags.get(field.name, ()), tokenizers))
        for field in schema.fields
    }
    if INPUT_IDS in tags:
        # The mask must stay aligned with its ids, and a tag takes no loss.
        tag_ids[LOSS_MASK] = (0,) * len(tag_ids[INPUT_IDS])
    new_fields = []
    for field in schema.fields:
        ids = tag_ids[field.name]
        new_fields.append(replace(field, prefix=field.prefix + ids, tag=field.tag + ids))
    return view.with_schema(replace(schema, fields=tuple(new_fields)))


def _resolve_tag(field: Field, tag: Any, tokenizers: StoredTokenizers) -> list[int]:
    """Return the ids of `tag`, which is text, an id, an array of ids, or a sequence of those."""
    if isinstance(tag, str):
        return tokenizers.get_tag_ids(field, tag)
    if isinstance(tag, list | tuple):
        return [token_id for part in tag for token_id in _resolve_tag(field, part, tokenizers)]
    return [validate_int("A tag's id", value, 0, MAX_ID) for value in np.ravel(tag).tolist()]


def unify_tokenizer_keys(
    members: Sequence[MemberSource], tokenizers: StoredTokenizers
) -> list[MemberSource]:
    """Return `members` with one key for tokenizers that have different files but equal tokens."""
    fields_by_key = {
        field.tokenizer: field
        for member in reversed(members)
        for field in member.schema.fields
        if field.tokenizer
    }
    first_member_keys = {field.tokenizer for field in members[0].schema.fields}
    stored_keys = {key for member in members for key in member.stored.tokenizers}
    # No tokenizer is loaded if the keys already agree, or if one is not stored.
    if fields_by_key.keys() <= first_member_keys or not fields_by_key.keys() <= stored_keys:
        return list(members)

    keys_by_tokens: dict[tuple[str, ...], str] = {}
    canonical_keys: dict[str | None, str] = {}
    # The first member's keys are sorted first, so they become the canonical ones.
    for key in sorted(fields_by_key, key=lambda key: key not in first_member_keys):
        tokens = tuple(tokenizers.load_for_field(fields_by_key[key]).list_tokens())
        canonical_keys[key] = keys_by_tokens.setdefault(tokens, key)

    unified_members = []
    for member in members:
        fields = tuple(
            replace(field, tokenizer=canonical_keys.get(field.tokenizer))
            for field in member.schema.fields
        )
        unified_members.append(member.with_schema(replace(member.schema, fields=fields)))
    return unified_members
