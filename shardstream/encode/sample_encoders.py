"""One encoder for each kind of sample: texts, pairs, preferences, conversations and masks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from shardstream.encode.chat import encode_chats
from shardstream.encode.config import EncoderConfig
from shardstream.errors import InputError, OptionError, format_option
from shardstream.format.block import Block, Column
from shardstream.format.schema import (
    CHOSEN,
    INPUT_IDS,
    LOSS_MASK,
    PREFERENCE_FIELDS,
    PROMPT,
    REJECTED,
    SOURCE,
    TARGET,
    Field,
    Schema,
    is_preference,
)
from shardstream.ingest.chat import COMPLETION, MESSAGES
from shardstream.ingest.chat.conversation import KEPT_CHAT_FIELDS
from shardstream.ingest.strings import column_to_strings
from shardstream.ragged import Array
from shardstream.text.chat import SPLIT_TURNS_OPTION, ChatEncoder
from shardstream.text.joining import breaks_when_joined, encode_joined, encode_preference
from shardstream.text.tokenization import FieldEncoder


class SampleEncoder(ABC):
    """Encodes a group of fields that belong together. Fields in no group are stored as given.

    Args:
        field_encoders: The encoder of each field of ids that `encode` returns.
    """

    prompt_name: str | None = None
    """The stored field, if any, whose ids are the start of a text that another field continues."""

    def __init__(self, field_encoders: Mapping[str, FieldEncoder]) -> None:
        self.field_encoders = field_encoders

    @abstractmethod
    def encode(self, samples: Block) -> Block:
        """Return the stored columns of the group."""

    def update_fields(self, stored_fields: list[Field]) -> list[Field]:
        """Return `stored_fields` with the fields that `encode` adds, removes or converts."""
        return stored_fields

    def breaks_when_joined(self, samples: Block, is_kept: Array) -> bool:
        """Return whether the ids of a kept prompt and its response give a wrong joined text."""
        return False

    def _remove_special_tokens(self, ids: Block) -> Block:
        """Remove the special tokens that the text spelled out and that readers add again."""
        return {
            name: self.field_encoders[name].strip_spelled_affixes(column, name != self.prompt_name)
            for name, column in ids.items()
        }


class TextEncoder(SampleEncoder):
    """Tokenizes each field independently."""

    def encode(self, samples: Block) -> Block:
        return {
            name: samples[name].map_items(partial(self._encode_texts, name))
            for name in self.field_encoders
        }

    def _encode_texts(self, name: str, texts: Column) -> Column:
        ids = self.field_encoders[name].encode(column_to_strings(texts))
        return self._remove_special_tokens({name: ids})[name]


class PairEncoder(TextEncoder):
    """Tokenizes `src` and `tgt` independently, with one tokenizer, so a reader may join them."""

    def breaks_when_joined(self, samples: Block, is_kept: Array) -> bool:
        prompts = column_to_strings(samples[SOURCE])
        responses = column_to_strings(samples[TARGET])
        return breaks_when_joined(self.field_encoders[SOURCE], prompts, responses, is_kept)


class JoinedPairEncoder(SampleEncoder):
    """Tokenizes `src`, `separator` and `tgt` as one text, and stores its ids in two parts."""

    prompt_name = SOURCE

    def __init__(self, field_encoders: Mapping[str, FieldEncoder], separator: str) -> None:
        super().__init__(field_encoders)
        self._separator = separator

    def encode(self, samples: Block) -> Block:
        prompt_ids, response_ids = encode_joined(
            self.field_encoders[SOURCE],
            column_to_strings(samples[SOURCE]),
            self._separator,
            column_to_strings(samples[TARGET]),
        )
        return self._remove_special_tokens({SOURCE: prompt_ids, TARGET: response_ids})


class PreferenceEncoder(SampleEncoder):
    """Tokenizes two responses after one prompt, which by default is their common start."""

    prompt_name = PROMPT

    def __init__(
        self,
        input_fields: tuple[Field, ...],
        field_encoders: Mapping[str, FieldEncoder],
        separator: str,
    ) -> None:
        super().__init__({PROMPT: field_encoders[CHOSEN], **field_encoders})
        self._has_prompt_text = PROMPT in field_encoders
        if not self._has_prompt_text and any(field.name == PROMPT for field in input_fields):
            raise InputError(
                f"{CHOSEN} and {REJECTED} have a tokenizer, but {PROMPT} has none. Name it for "
                f"{PROMPT} too or, to store that field as it is, rename it."
            )
        self._separator = separator

    def update_fields(self, stored_fields: list[Field]) -> list[Field]:
        if self._has_prompt_text:
            return stored_fields
        return [replace(self.field_encoders[CHOSEN].field, name=PROMPT), *stored_fields]

    def encode(self, samples: Block) -> Block:
        prompts = None
        if self._has_prompt_text:
            prompts = column_to_strings(samples[PROMPT])
        responses = [column_to_strings(samples[name]) for name in (CHOSEN, REJECTED)]
        ids = encode_preference(self.field_encoders[PROMPT], prompts, self._separator, responses)
        return self._remove_special_tokens(dict(zip(PREFERENCE_FIELDS, ids, strict=True)))


class ConversationEncoder(SampleEncoder):
    """Renders `messages` to ids and a loss mask, or `chosen` and `rejected` to a preference.

    With `keeps_chats`, the JSON of the conversations is stored too.
    """

    def __init__(
        self,
        input_fields: tuple[Field, ...],
        field_encoder: FieldEncoder,
        chat: ChatEncoder,
        keeps_chats: bool,
    ) -> None:
        super().__init__(dict.fromkeys((INPUT_IDS, *PREFERENCE_FIELDS), field_encoder))
        self._chat = chat
        # The chat template writes the special tokens, so readers add none.
        ids_field = replace(field_encoder.field, prefix=(), suffix=())
        input_names = {field.name for field in input_fields}
        self._kept_names = {}
        if keeps_chats:
            self._kept_names = {
                name: kept_name
                for name, kept_name in KEPT_CHAT_FIELDS.items()
                if name in input_names
            }
        conflicts = input_names.intersection(self._kept_names.values())
        if conflicts:
            raise InputError(f"The conversations are kept as {min(conflicts)}. Rename that field.")
        if is_preference(input_names):
            if chat.learn != "assistant":
                raise OptionError(
                    f"A preference learns its two answers. Leave out {format_option('learn')}."
                )
            if chat.split_turns:
                raise OptionError(
                    f"A preference compares whole answers. Omit {SPLIT_TURNS_OPTION}."
                )
            self._output_fields = [replace(ids_field, name=name) for name in PREFERENCE_FIELDS]
            return
        if MESSAGES not in input_names:
            raise InputError(
                f"Chats need the field {MESSAGES}, or {PROMPT} and {COMPLETION}, or {CHOSEN} and "
                f"{REJECTED}, and the samples hold {Schema(input_fields).describe()}."
            )
        if input_names & {INPUT_IDS, LOSS_MASK}:
            raise InputError(f"Chats become {INPUT_IDS} and {LOSS_MASK}. Rename those fields.")
        self._output_fields = [ids_field, Field(LOSS_MASK, "tokens", pad_id=0)]

    def update_fields(self, stored_fields: list[Field]) -> list[Field]:
        other_fields = [f for f in stored_fields if f.name not in (MESSAGES, CHOSEN, REJECTED)]
        kept_fields = [Field(name, "string") for name in self._kept_names.values()]
        return self._output_fields + other_fields + kept_fields

    def encode(self, samples: Block) -> Block:
        kept_columns = {kept_name: samples[name] for name, kept_name in self._kept_names.items()}
        return encode_chats(self._chat, samples) | kept_columns


class FloatMaskEncoder(SampleEncoder):
    """Converts a `loss_mask` of floats to `mask_field`, which holds integers."""

    def __init__(self, mask_field: Field) -> None:
        super().__init__({})
        self._mask_field = mask_field

    def update_fields(self, stored_fields: list[Field]) -> list[Field]:
        return [self._mask_field if f.name == LOSS_MASK else f for f in stored_fields]

    def encode(self, samples: Block) -> Block:
        mask = samples[LOSS_MASK]
        invalid_values = mask.values[(mask.values != 0) & (mask.values != 1)]
        if len(invalid_values):
            raise InputError(
                f"{LOSS_MASK} holds {invalid_values[0]}, but must hold only 0 and 1. Store weights "
                "under another name."
            )
        return {LOSS_MASK: Column(mask.values.astype(np.uint8), mask.lengths)}


def create_sample_encoders(
    input_fields: tuple[Field, ...],
    text_encoders: Mapping[str, FieldEncoder],
    config: EncoderConfig,
) -> list[SampleEncoder]:
    """Divide `input_fields` into groups, and return an encoder for each group."""
    encoders: list[SampleEncoder] = []
    ungrouped = dict(text_encoders)
    if config.chat:
        encoders.append(
            ConversationEncoder(
                input_fields, config.encoders[INPUT_IDS], config.chat, config.keeps_chats
            )
        )

    pair = {name: ungrouped[name] for name in (SOURCE, TARGET) if name in ungrouped}
    # Texts can be tokenized together only if they have the same tokenizer.
    has_target_list = any(field.name == TARGET and field.is_list for field in input_fields)
    if len(pair) == 2 and _has_one_tokenizer(pair) and not has_target_list:
        if config.separator is None:
            encoders.append(PairEncoder(pair))
        else:
            encoders.append(JoinedPairEncoder(pair, config.separator))
        ungrouped = {name: encoder for name, encoder in ungrouped.items() if name not in pair}

    preference = {name: ungrouped[name] for name in PREFERENCE_FIELDS if name in ungrouped}
    # A prompt that is given as ids stays as it is, so its responses are tokenized independently.
    has_prompt_ids = any(f.name == PROMPT and f.kind == "tokens" for f in input_fields)
    if is_preference(preference) and _has_one_tokenizer(preference) and not has_prompt_ids:
        encoders.append(PreferenceEncoder(input_fields, preference, config.separator or ""))
        ungrouped = {name: encoder for name, encoder in ungrouped.items() if name not in preference}

    if config.separator is not None and not any(encoder.prompt_name for encoder in encoders):
        raise InputError(
            f"A separator joins the texts {SOURCE} and {TARGET}, with one tokenizer for both, "
            f"and the samples hold {Schema(input_fields).describe()}."
        )
    # The texts that belong to no group are tokenized independently.
    encoders.append(TextEncoder(ungrouped))
    if any(f.name == LOSS_MASK and f.kind == "array" and not f.shape for f in input_fields):
        encoders.append(FloatMaskEncoder(config.get_stored_field(Field(LOSS_MASK, "tokens"))))
    return encoders


def _has_one_tokenizer(field_encoders: Mapping[str, FieldEncoder]) -> bool:
    return len({encoder.tokenizer.key for encoder in field_encoders.values()}) == 1
