"""Decides which special tokens belong to a field's role, such as `src`, and which to its text."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from shardstream.format.schema import Field, Schema

if TYPE_CHECKING:  # reading a dataset must not import a tokenizer library
    from shardstream.text.tokenizer import Tokenizer

# The language tokens of NLLB, mBART and M2M100: deu_Latn, de_DE, __de__.
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}|__\w+__")

type TokenizerLoader = Callable[[Field], Tokenizer]


def assign_role(field: Field, name: str, role: Field | None, load: TokenizerLoader) -> Field:
    """Rename `field`, and give it the special tokens of `role`, except for language tokens.

    Args:
        field: The stored field.
        name: Its new name.
        role: The stored field that has that name, if any.
        load: Returns a field's tokenizer. It is called only if the special tokens differ.
    """
    field = replace(field, name=name)
    if not (role and field.tokenizer and role.tokenizer == field.tokenizer):
        return field
    if (role.prefix, role.suffix) == (field.prefix, field.suffix):
        return field
    # Ids that were stored unchanged already contain their special tokens.
    if not (role.added_count and field.added_count):
        return field
    language_ids = _get_language_ids(load(field))
    # A language token describes the text, unless it is part of a tag.
    field_language_ids = [
        token_id
        for token_id in (*field.prefix, *field.suffix)
        if token_id in language_ids and token_id not in field.tag
    ]
    replacements = {}
    if field_language_ids:
        replacements = dict.fromkeys(language_ids - set(role.tag), field_language_ids[0])
    prefix = tuple(replacements.get(token_id, token_id) for token_id in role.prefix)
    suffix = tuple(replacements.get(token_id, token_id) for token_id in role.suffix)
    return replace(field, prefix=prefix, suffix=suffix, tag=role.tag, eos_id=role.eos_id)


def get_task_ids(field: Field, schema: Schema, load: TokenizerLoader) -> tuple[int, ...]:
    """Return the ids of the `prefix` text that `field` of `schema` was written with.

    In `field.prefix`, they follow the template's special tokens and precede any tag.
    """
    ids = field.prefix[: len(field.prefix) - len(field.tag)]
    if not (ids and field.tokenizer):
        return ()
    tokenizer = load(field)
    template_prefix, _ = tokenizer.get_affixes()
    start = len(template_prefix)
    if not start:
        # The template has no prefix, but the write may have had a `bos_id`. That shows as a
        # special id with which all fields of this tokenizer start.
        first_ids = [
            other.prefix[:1] for other in schema.fields if other.tokenizer == field.tokenizer
        ]
        is_shared = len(first_ids) > 1 and set(first_ids) == {ids[:1]}
        is_special = ids[0] in tokenizer.get_special_tokens().values()
        if ids[0] == tokenizer.get_role_id("bos") or (is_shared and is_special):
            start = 1
    language_ids = _get_language_ids(tokenizer)
    while start < len(ids) and ids[start] in language_ids:
        start += 1
    return ids[start:]


def find_misplaced_task(
    field: Field, stored_name: str, stored_schema: Schema, load: TokenizerLoader
) -> str | None:
    """Return the prefix text of a renamed `field`, if it was written for another text or role.

    A prefix may describe the text ("translate German to English") or the role ("query"), so neither
    that of `stored_name` nor that of the new name is known to be correct.
    """
    origin = stored_schema.get(stored_name)
    role = stored_schema.get(field.name)
    if not (origin and role and field.tokenizer) or origin.prefix == role.prefix:
        return None
    task_ids = get_task_ids(field, stored_schema, load)
    if not task_ids:
        return None
    if get_task_ids(origin, stored_schema, load) == get_task_ids(role, stored_schema, load):
        return None
    return load(field).decode(task_ids)


def _get_language_ids(tokenizer: Tokenizer) -> set[int]:
    special_ids = tokenizer.get_special_tokens()
    return {token_id for token, token_id in special_ids.items() if _LANGUAGE_TOKEN.fullmatch(token)}
