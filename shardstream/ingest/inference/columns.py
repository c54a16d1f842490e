"""Inference of a `ColumnMapping` from the column names of each file of a corpus."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from shardstream.errors import format_option
from shardstream.format.schema import (
    CHOSEN,
    INPUT_IDS,
    LABEL,
    LOSS_MASK,
    PREFERENCE_FIELDS,
    PROMPT,
    REJECTED,
    SOURCE,
    TARGET,
    is_preference,
)
from shardstream.ingest.chat import (
    ANSWER_KEYS,
    COMPLETION,
    CONTEXT_PARTS,
    HISTORY,
    INPUT,
    KTO_LABEL_KEYS,
    MESSAGES,
    REASONING,
    REASONING_KEYS,
    SIDES_AS_PARTS,
    SYSTEM,
    ends_with_answer,
    has_messages,
    is_turn_pair,
)
from shardstream.ingest.inference import column_names
from shardstream.ingest.inference.mapping import (
    ALPACA_INPUT,
    PART_PREFIX,
    SCORE,
    ColumnMapping,
    format_fields_option,
    format_names,
    match_column,
)
from shardstream.ingest.inference.retrieval import match_retrieval_columns
from shardstream.ingest.stats import ColumnError
from shardstream.ingest.unused_keys import KeyRole, format_ignore_option, get_key_role

_MASK_COLUMNS = ("loss_mask", "completion_mask", "assistant_masks")
_PROMPT_COLUMNS = (PROMPT, "conversations", MESSAGES, "question", "instruction", "query", "input")
# If such a column's type shows no messages, its first value may: as JSON text, for example.
_SERIALIZED_COLUMNS = (MESSAGES, "conversations", "conversation", PROMPT, CHOSEN, REJECTED)

# Returns one of the first values of a top-level column, or None.
type ValueGetter = Callable[[str], Any]


class _Candidate(NamedTuple):
    """The columns that a rule proposes. `fields` is empty if the names are ambiguous."""

    fields: dict[str, str]
    optional_columns: dict[str, str]
    has_chats: bool = False


class ColumnInference:
    """Holds a corpus's mapping, and infers its fields if the user named none.

    The first file determines the mapping. Later files may have other columns for the same fields.
    """

    def __init__(self, mapping: ColumnMapping) -> None:
        self._mapping = mapping
        # What the user specified, from which the inference for each file starts.
        self._declared_mapping = mapping
        # Set in the inference for one file.
        self._corpus_inference: ColumnInference | None = None
        self.prefers_chats: Callable[[], bool] = bool
        """Whether instructions become conversations. It is lazy, since it may load a tokenizer."""
        self.earlier_sides: Sequence[tuple[str, str]] = ()
        """The columns or files that `src` and `tgt` came from in the dataset's earlier corpora."""

    @property
    def mapping(self) -> ColumnMapping:
        return self._mapping

    def with_mapping(self, mapping: ColumnMapping) -> ColumnInference:
        inference = ColumnInference(mapping)
        inference.prefers_chats = self.prefers_chats
        inference.earlier_sides = self.earlier_sides
        if not self._declared_mapping.fields:
            inference._declared_mapping = replace(
                self._declared_mapping, filter_columns=mapping.filter_columns
            )
        return inference

    def create_file_inference(self) -> ColumnInference:
        """Return the inference for one file, which must give the fields of the corpus."""
        inference = ColumnInference(self._declared_mapping)
        inference._corpus_inference = self
        return inference

    def infer_mapping(
        self,
        names: Sequence[str],
        location: str,
        are_languages: bool = False,
        get_value: ValueGetter | None = None,
    ) -> ColumnMapping:
        """Return the mapping. If it has no fields yet, infer them from `names` or raise."""
        if self._mapping.fields:
            return self._mapping
        corpus = self._corpus_inference
        if corpus is None:
            self._mapping = self._infer(names, location, are_languages, get_value)
        # In a format whose columns are languages, every file must have those of the first.
        elif are_languages or not corpus.mapping.fields:
            self._mapping = corpus.infer_mapping(names, location, are_languages, get_value)
        else:
            self._mapping = self._infer_for_later_file(corpus.mapping, names, location, get_value)
        return self._mapping

    def _infer_for_later_file(
        self,
        first_mapping: ColumnMapping,
        names: Sequence[str],
        location: str,
        get_value: ValueGetter | None,
    ) -> ColumnMapping:
        """Return a mapping of `names` that gives the same fields as `first_mapping`, or raise."""
        self.prefers_chats = partial(bool, first_mapping.has_chats)
        first_fields = first_mapping.fields
        if SOURCE in first_fields and TARGET in first_fields:
            self.earlier_sides = [(first_fields[SOURCE], first_fields[TARGET])]
        # If the file has the first file's columns, those apply, and its others are unused keys.
        names_and_keys = [*names, *map(_get_top_level_key, names)]
        has_first_columns = all(
            match_column(column, names_and_keys) for column in first_fields.values()
        )
        try:
            mapping = self._infer(names, location, are_languages=False, get_value=get_value)
        except ColumnError:
            if has_first_columns:
                return first_mapping
            raise
        if _describe_samples(mapping) == _describe_samples(first_mapping):
            return mapping
        if has_first_columns:
            return first_mapping
        raise ColumnError(
            f"{location} has the columns {format_names(names)}, which give "
            f"{_describe_samples(mapping)}. The first file gives "
            f"{_describe_samples(first_mapping)}.",
            remedy="Write the files as separate datasets, or omit a column with "
            f"{format_option('ignore')}.",
        )

    def _infer(
        self,
        names: Sequence[str],
        location: str,
        are_languages: bool,
        get_value: ValueGetter | None,
    ) -> ColumnMapping:
        mapping = self._mapping
        # The label and the filter columns already have a role, so they cannot become sides.
        reserved = [*mapping.stored_columns.values(), *mapping.filter_columns.values()]
        available = [
            name for name in names if not any(match_column(column, [name]) for column in reserved)
        ]
        available = [name for name in available if not mapping.is_ignored(name)]
        chat_columns = _find_chat_columns(available, get_value)
        candidate = _match_prompt(available, chat_columns, get_value, bool(mapping.templates))
        if candidate is None:
            candidate = _match_record_style(available, chat_columns, self.prefers_chats, get_value)
        if candidate is None:
            fields = self._infer_sides(available, location, are_languages, get_value)
            if not mapping.has_label:
                fields |= _find_similarity_score(fields, available)
            candidate = _Candidate(fields, {})

        candidate_columns = (*candidate.fields.values(), *candidate.optional_columns.values())
        used = {_get_top_level_key(column) for column in candidate_columns}
        used.update(mapping.optional_columns.values())
        unused = [name for name in available if _get_top_level_key(name) not in used]
        unused_label = None
        if not mapping.has_label:
            unused_label = column_names.find_label_column(unused)
        unused_context = column_names.find_context_columns(unused)
        has_unused_context = bool(unused_context)
        # Dropping a label or a part of the question would change what is learned.
        if candidate.fields and not unused_label and not has_unused_context:
            return _apply_candidate(mapping, candidate)
        remedy = _suggest_options(candidate, available, unused_label, has_unused_context)
        if candidate.fields:
            unused_name = unused_label or _get_top_level_key(unused_context[0])
            ignore_option = format_ignore_option(unused_name)
            remedy = f"{unused_name!r} is not used. To ignore it, pass {ignore_option}. {remedy}"
        raise ColumnError(f"{location} has the columns {format_names(names)}.", remedy=remedy)

    def _infer_sides(
        self,
        names: Sequence[str],
        location: str,
        are_languages: bool,
        get_value: ValueGetter | None,
    ) -> dict[str, str]:
        """Return the columns of `src` and perhaps `tgt`, or no fields if they are ambiguous."""
        pairs = column_names.find_named_pairs(names)
        if not pairs:
            # An append reuses the columns of earlier corpora, whatever their names.
            earlier_pairs = {pair for pair in self.earlier_sides if {*pair} <= {*names}}
            if len(earlier_pairs) == 1:
                pairs = list(earlier_pairs)
        languages = names
        if not are_languages:
            languages = column_names.find_unambiguous_languages(names)
        # Language names imply no direction, so the file's order applies, unless an earlier
        # corpus has the opposite one.
        if not pairs and len(languages) == 2:
            first, second = languages
            if self._is_reversed(first, second, location):
                pairs = [(second, first)]
            else:
                pairs = [(first, second)]
        if len(pairs) == 1:
            return _map_sides(pairs[0])
        text_column = column_names.find_single_text_column(names, get_value)
        if text_column and not pairs:
            return {SOURCE: text_column}
        return {}

    def _is_reversed(self, first: str, second: str, location: str) -> bool:
        """Return whether `first` was the target in earlier corpora, so that it stays the target."""
        # Names are compared by their dotted parts, so that `translation.de` matches `train.de`.
        first_words, second_words = _get_distinct_words(first, second)
        directions = set()
        for earlier_pair in self.earlier_sides:
            source_words, target_words = _get_distinct_words(*earlier_pair)
            kept_count = bool(first_words & source_words) + bool(second_words & target_words)
            swapped_count = bool(first_words & target_words) + bool(second_words & source_words)
            if kept_count != swapped_count:
                directions.add(swapped_count > kept_count)
        if len(directions) > 1:
            option = format_option(
                "fields={'src': COLUMN, 'tgt': COLUMN}",
                flag="--field src=COLUMN and --field tgt=COLUMN",
            )
            raise ColumnError(
                f"{location} has the columns {first} and {second}, which the dataset holds in both "
                "directions.",
                remedy=f"Choose with {option}.",
            )
        return directions == {True}


def _describe_samples(mapping: ColumnMapping) -> str:
    """Return a description that is equal for mappings whose samples fit in one dataset."""
    names = [name for name in mapping.fields if not mapping.is_chat_part(name)]
    if mapping.has_inferred_score:
        names[names.index(LABEL)] = SCORE
    if PART_PREFIX + CHOSEN in mapping.fields:
        names += [CHOSEN, REJECTED]
    elif mapping.has_chats:
        names.append(MESSAGES)
    description = f"the fields {', '.join(sorted(names))}"
    if mapping.has_chats:
        return f"{description} (conversations)"
    if mapping.is_continued:
        return f"{description} (one continued text)"
    return description


def _find_similarity_score(sides: dict[str, str], names: Sequence[str]) -> dict[str, str]:
    """Return the field `label` if `sides` are two equivalent sentences, and a column scores them.

    Beside a source and its target, a score may as well be a weight or a filter.
    """
    matches = match_column(SCORE, names)
    if matches and len(sides) == 2 and column_names.is_symmetric_pair(*sides.values()):
        return {LABEL: names[matches[0]]}
    return {}


def _get_distinct_words(first: str, second: str) -> tuple[set[str], set[str]]:
    first_words = set(first.split("."))
    second_words = set(second.split("."))
    return first_words - second_words, second_words - first_words


def _get_top_level_key(name: str) -> str:
    return name.partition(".")[0]


def _map_sides(pair: Sequence[str]) -> dict[str, str]:
    return dict(zip((SOURCE, TARGET), pair, strict=True))


def _add_part_prefix(columns: dict[str, str]) -> dict[str, str]:
    return {PART_PREFIX + part: column for part, column in columns.items()}


def _apply_candidate(mapping: ColumnMapping, candidate: _Candidate) -> ColumnMapping:
    fields = candidate.fields
    has_chats = candidate.has_chats or bool(mapping.templates)
    if has_chats and not candidate.has_chats:
        # A system template turns plain pairs and preferences into conversations.
        new_names = {side: PART_PREFIX + part for side, part in SIDES_AS_PARTS.items()}
        new_names |= {part: PART_PREFIX + part for part in PREFERENCE_FIELDS}
        fields = {new_names.get(name, name): column for name, column in fields.items()}
    mapping = replace(mapping, fields=fields, has_chats=has_chats)
    return mapping.with_optional_columns(candidate.optional_columns)


def _suggest_options(
    candidate: _Candidate, names: Sequence[str], label: str | None, has_unused_context: bool
) -> str:
    """Return the remedy for columns that could not be inferred."""
    fields = candidate.fields
    is_sentence_pair = (
        len(names) == 2
        and all(map(column_names.can_be_sentence, names))
        and not any(map(column_names.is_often_class, names))
    )
    if not fields and is_sentence_pair:
        fields = _map_sides(names)
    if MESSAGES in fields:
        return f"To read only the conversations, pass {format_option('chat', fields[MESSAGES])}."
    fields_option = format_option(
        "fields={'src': COLUMN} or, for pairs, fields={'src': COLUMN, 'tgt': COLUMN}",
        flag="--field src=COLUMN and, for pairs, --field tgt=COLUMN",
    )
    label_option = format_option("label=COLUMN", flag="--label COLUMN")
    remedy = f"Choose with {fields_option}. A class or a score is {label_option}."
    if candidate.has_chats or ALPACA_INPUT in candidate.optional_columns:
        return (
            f"{remedy} For chats, use {format_option('chat=COLUMN', flag='--chat COLUMN')}, or "
            f"{format_option('user')} and {format_option('assistant')} as in '{{COLUMN}}'."
        )
    if fields and not candidate.optional_columns and not has_unused_context:
        return f"If that is what they mean, pass {format_fields_option(fields, label)}"
    return remedy


def _find_chat_columns(names: Sequence[str], get_value: ValueGetter | None) -> list[str]:
    """Return the columns that hold messages or turn pairs."""
    nested_keys: dict[str, list[str]] = {}
    for name in names:
        column, _, nested_key = name.partition(".")
        nested_keys.setdefault(column, []).append(nested_key)
    # Alpaca's history belongs to its instruction, and is no conversation of its own.
    if "instruction" in nested_keys:
        nested_keys.pop(HISTORY, None)
    chat_columns = []
    for column, keys in nested_keys.items():
        is_chat = "role" in keys or "from" in keys or is_turn_pair(keys)
        if keys == [""] and get_value and column.casefold() in _SERIALIZED_COLUMNS:
            is_chat = has_messages(get_value(column))
        if is_chat:
            chat_columns.append(column)
    return chat_columns


def _match_record_style(
    names: Sequence[str],
    chat_columns: Sequence[str],
    prefers_chats: Callable[[], bool],
    get_value: ValueGetter | None,
) -> _Candidate | None:
    """Recognize the usual records of preference, chat, instruction and embedding datasets."""
    keys = {key.casefold(): key for key in map(_get_top_level_key, names)}
    if is_preference(keys):
        return _match_preference(keys, bool(chat_columns), prefers_chats)

    # KTO datasets mark each answer as good or bad in a column of its own.
    kto_label = _find_synonym(keys, LABEL, KTO_LABEL_KEYS)
    if PROMPT in keys and COMPLETION in keys:
        if chat_columns:
            parts = _add_part_prefix({PROMPT: keys[PROMPT], COMPLETION: keys[COMPLETION]})
            return _Candidate(parts | kto_label, _get_chat_columns(keys), has_chats=True)
        if kto_label:
            return _Candidate(_map_sides((keys[PROMPT], keys[COMPLETION])) | kto_label, {})
    if chat_columns:
        fields = {}
        if len(chat_columns) == 1:
            fields = {MESSAGES: chat_columns[0]} | kto_label
        answer_column = _find_synonym(keys, PART_PREFIX + COMPLETION, ANSWER_KEYS)
        return _Candidate(fields, _get_chat_columns(keys) | answer_column, has_chats=True)
    if "instruction" in keys and len(keys.keys() & {"output", "response"}) == 1:
        return _match_instruction(keys, prefers_chats)

    # Pre-tokenized records: the first mask is the field, and the others are merged into it.
    masks = [name for name in _MASK_COLUMNS if name in names]
    if INPUT_IDS in names and masks:
        other_masks = {name: name for name in (*masks[1:], "labels") if name in names}
        return _Candidate(
            {INPUT_IDS: INPUT_IDS, LOSS_MASK: masks[0]}, _add_part_prefix(other_masks)
        )

    retrieval_columns = match_retrieval_columns(names, get_value)
    if retrieval_columns:
        return _Candidate(*retrieval_columns)

    pairs = column_names.find_named_pairs(names)
    # Only a conversation has a position for a system message, as in OpenOrca.
    if len(pairs) == 1 and keys.keys() & {SYSTEM, "system_prompt"} and prefers_chats():
        parts = _add_part_prefix(dict(zip((PROMPT, COMPLETION), pairs[0], strict=True)))
        return _Candidate(parts, _get_chat_columns(keys), has_chats=True)
    return None


def _match_prompt(
    names: Sequence[str],
    chat_columns: Sequence[str],
    get_value: ValueGetter | None,
    has_system_template: bool,
) -> _Candidate | None:
    """Recognize a `prompt` that has no answer to learn. Reference answers become kept fields."""
    keys = {key.casefold(): key for key in map(_get_top_level_key, names)}
    column = keys.get(PROMPT)
    if not column or keys.keys() & {CHOSEN, REJECTED, *ANSWER_KEYS}:
        return None
    if chat_columns:
        if [*chat_columns] != [column] or not get_value or ends_with_answer(get_value(column)):
            return None
    elif column not in names or column_names.find_named_pairs(names):
        return None
    kept_fields = {
        name: name
        for name in names
        if _get_top_level_key(name) != column and column_names.is_reference(name)
    }
    if chat_columns or has_system_template:
        fields = {PART_PREFIX + PROMPT: column} | kept_fields
        return _Candidate(fields, _get_context_columns(keys), has_chats=True)
    # Any other text beside a plain prompt may be its target.
    other_names = [name for name in names if name != column and name not in kept_fields]
    if any(get_key_role(name) is not KeyRole.METADATA for name in other_names):
        return None
    return _Candidate({SOURCE: column} | kept_fields, {})


def _match_preference(
    keys: dict[str, str], has_message_lists: bool, prefers_chats: Callable[[], bool]
) -> _Candidate:
    prompt_key = next((key for key in _PROMPT_COLUMNS if key in keys), None)
    fields = {}
    if prompt_key:
        fields[PROMPT] = keys[prompt_key]
    fields[CHOSEN] = keys[CHOSEN]
    fields[REJECTED] = keys[REJECTED]
    is_alpaca = prompt_key == "instruction"
    # `prefers_chats` is evaluated last, since it may load a tokenizer.
    if has_message_lists or ((is_alpaca or SYSTEM in keys) and prefers_chats()):
        optional_columns = _get_context_columns(keys)
        if is_alpaca:
            optional_columns |= _get_optional_columns(keys, INPUT, HISTORY)
        return _Candidate(_add_part_prefix(fields), optional_columns, has_chats=True)
    if is_alpaca:
        return _Candidate(fields, _get_optional_columns(keys, INPUT))
    return _Candidate(fields, {})


def _match_instruction(keys: dict[str, str], prefers_chats: Callable[[], bool]) -> _Candidate:
    prompt = keys["instruction"]
    completion = keys.get("output") or keys["response"]
    # Beside an instruction, a column named `label` may be a class, so only `kto_tag` is inferred.
    kto_label = _find_synonym(keys, LABEL, [key for key in KTO_LABEL_KEYS if key != LABEL])
    # Dolly's `context` is Alpaca's `input`.
    if "context" in keys and INPUT not in keys:
        keys = keys | {INPUT: keys["context"]}
    if not prefers_chats():
        sides = _map_sides((prompt, completion))
        return _Candidate(sides | kto_label, _get_optional_columns(keys, INPUT))
    parts = _add_part_prefix({PROMPT: prompt, COMPLETION: completion})
    optional_columns = _get_chat_columns(keys) | _get_optional_columns(keys, INPUT, HISTORY)
    return _Candidate(parts | kto_label, optional_columns, has_chats=True)


def _find_synonym(keys: dict[str, str], field: str, synonyms: Sequence[str]) -> dict[str, str]:
    """Return `field` with the first column among `synonyms`, or nothing if there is none."""
    for key in synonyms:
        if key in keys:
            return {field: keys[key]}
    return {}


def _get_chat_columns(keys: dict[str, str]) -> dict[str, str]:
    """Return the optional columns of a conversation that is not a preference."""
    return _get_context_columns(keys) | _find_synonym(keys, PART_PREFIX + REASONING, REASONING_KEYS)


def _get_optional_columns(keys: dict[str, str], *parts: str) -> dict[str, str]:
    """A part that the first records lack keeps its usual name, since later ones may have it."""
    return {PART_PREFIX + part: keys.get(part, part) for part in parts}


def _get_context_columns(keys: dict[str, str]) -> dict[str, str]:
    columns = _get_optional_columns(keys, *CONTEXT_PARTS)
    if "system_prompt" in keys:
        columns[PART_PREFIX + SYSTEM] = keys["system_prompt"]
    return columns
