"""Encodes conversations with a tokenizer's chat template, to token ids and a loss mask."""

import copy
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.errors import (
    InputError,
    OptionError,
    check_choice,
    format_option,
    render_flags,
    render_keywords,
)
from shardstream.format.block import Column
from shardstream.format.wire import compute_hex_hash
from shardstream.ingest.chat import ASSISTANT, Conversation, Message, is_learned
from shardstream.ingest.chat.conversation import UNLEARNED_SPANS, WEIGHT
from shardstream.ragged import Array
from shardstream.storage.directory import Location
from shardstream.text.chat_renderer import TEMPLATE_OPTION, TemplateRenderer
from shardstream.text.chat_template import ChatTemplate, Rendering
from shardstream.text.chat_tokenizer import TemplateConfig
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.markers import Span, is_empty
from shardstream.text.spans import SpanEncoder
from shardstream.text.tokenizer import Tokenizer
from shardstream.text.training_templates import find_training_template

Learn = Literal["assistant", "last", "all"]
# A special token is escaped by adding this to its first code point, which moves that character
# into a private use plane. The length is unchanged, so character spans stay valid.
_ESCAPE_OFFSET = 0x100000
_NEVER_MATCHES = "(?!)"
SPLIT_TURNS_OPTION = format_option("Chat(split_turns=True)", flag="--split-turns")
# The provenance key of a stop token that the tokenizer encodes as several ids.
SPLIT_STOP_TOKEN = "split_stop_token"
# The provenance key of a list with each distinct `learn` and `options` that made a write's samples.
CHAT_SETTINGS = "chat_settings"

_log = logging.getLogger("shardstream")


@dataclass(frozen=True)
class Chat:
    """How a `Writer` renders conversations.

    Args:
        template: A Jinja file that replaces the tokenizer's chat template.
        options: Variables for the template, such as `enable_thinking`. They are added to those of
            an input dataset that kept its messages. None drops one that the template lacks.
        learn: Which tokens the loss mask selects: those of all "assistant" turns, of the "last"
            assistant turn, or "all" tokens. By default that of an input dataset that kept its
            messages, and otherwise "assistant".
        split_turns: Store one sample for each learned turn, with the messages before it as
            context. A template then keeps the reasoning of every turn.
    """

    template: Location | None = None
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    learn: Learn | None = None
    split_turns: bool = False

    def __post_init__(self) -> None:
        if self.learn is None:
            return
        check_choice("learn", self.learn, get_args(Learn))
        if self.split_turns and self.learn != "assistant":
            raise OptionError(
                f"{SPLIT_TURNS_OPTION} learns each turn of the assistant once.",
                remedy=f"Omit {format_option('learn')}.",
            )


class RejectedChatError(InputError):
    """A chat template cannot render a conversation."""

    conversation = ""
    """The conversation's JSON text, by which a writer finds its file and line."""


class EncodedChats(NamedTuple):
    """The ids and the loss masks of some conversations."""

    ids: Column
    mask: Column
    # For each conversation, the number of learned turns whose reasoning the template omitted.
    dropped_reasoning_counts: Array


class _LearnedText(NamedTuple):
    text: str
    spans: list[Span]
    dropped_reasoning_count: int


class ChatEncoder:
    """Renders and tokenizes conversations.

    Args:
        config: The tokenizer's templates and their variables.
        tokenizer: The tokenizer, in the form that the dataset stores.
        chat: The rendering options.
        control_tokens: Encode message text that spells a special token as that token.
        user_tokens: The tokens that the user added, which are always recognized in messages.
    """

    def __init__(
        self,
        config: TemplateConfig,
        tokenizer: Tokenizer,
        chat: Chat,
        control_tokens: bool,
        user_tokens: Collection[str] = (),
    ) -> None:
        has_template = config.sources or chat.template
        if not (has_template and isinstance(tokenizer, JsonTokenizer)):
            raise InputError(
                f"{tokenizer.name} has no chat template, or no tokenizer.json.",
                remedy=f"Pass the tokenizer of an instruction-tuned model, or {TEMPLATE_OPTION}.",
            )
        # `sources` has two templates: for conversations without tools, and with tools.
        if chat.template:
            name = Path(chat.template).name
            sources = [_read_template(chat.template)] * 2
        else:
            name = tokenizer.name
            sources = config.sources
        self._name = name
        self._sources = sources
        self._tokenizer = tokenizer
        self._user_chat = chat
        self._control_tokens = control_tokens
        self._special_tokens = config.special_tokens
        self._added_tokens = frozenset([*tokenizer.engine.list_added_tokens(), *user_tokens])
        # A tuned model's tokenizer may be given another model's template. Its ids are then still
        # those of `apply_chat_template`, and `prepare_model` raises unless the model can stop.
        self._allows_split_stop = bool(chat.template and config.sources)

        escaped_tokens = []
        if not control_tokens:
            # Longest first, since a regex alternation takes its first match.
            escaped_tokens = sorted(tokenizer.get_special_tokens(), key=len)[::-1]
            escaped_tokens = [token for token in escaped_tokens if token not in user_tokens]
        self._escapes = {token: _escape_token(token) for token in escaped_tokens}
        self._token_pattern = re.compile("|".join(map(re.escape, escaped_tokens)) or _NEVER_MATCHES)

        self._apply_settings(chat)
        if SPLIT_STOP_TOKEN in self.provenance:
            _warn_of_split_stop(self.provenance[SPLIT_STOP_TOKEN])

    def _apply_settings(self, chat: Chat) -> None:
        """Set the attributes that depend on `chat.options`, `chat.learn` and `chat.split_turns`."""
        options = {}
        for name, value in chat.options.items():
            if self._has_option(name):
                options[name] = value
            elif value is not None:
                # Jinja ignores unused variables, so a misspelled option would have no effect.
                raise OptionError(f"The chat template of {self._name} has no option {name!r}.")
        renderers = [
            TemplateRenderer(source, self._name, self._special_tokens | options)
            for source in self._sources
        ]
        self._templates = [
            ChatTemplate(renderer, self._added_tokens, self._allows_split_stop)
            for renderer in renderers
        ]
        self.learn = chat.learn or "assistant"
        self.split_turns = chat.split_turns
        self._learns_last_turn = chat.learn == "last" or chat.split_turns
        self.settings = hash_chat_settings(self._sources, options, self.learn, self._control_tokens)
        json_options = json.loads(json.dumps(options, default=str))
        self.provenance: dict[str, Any] = {
            "chat": self.settings,
            "chat_template": {"sources": self._sources, "options": json_options},
            CHAT_SETTINGS: [{"learn": self.learn, "options": json_options}],
        }
        """What a manifest records, so that a model can be saved with the same template."""
        split_stop_token = self._allows_split_stop and self._templates[0].find_split_stop_token()
        if split_stop_token:
            self.provenance[SPLIT_STOP_TOKEN] = split_stop_token

    def inherit_settings(self, records: Sequence[Mapping[str, Any]]) -> ChatEncoder:
        """Return a copy whose defaults for `learn` and `options` are those of provenance `records`.

        Raise OptionError if the records differ in a setting that the user has not overridden.
        """
        stored = [settings for record in records for settings in record.get(CHAT_SETTINGS, ())]
        if not stored:
            return self
        chat = self._user_chat
        learn = chat.learn
        if not (learn or chat.split_turns):
            learn = _get_common_value([entry["learn"] for entry in stored], format_option("learn"))
        options = {}
        for name in dict.fromkeys(name for entry in stored for name in entry["options"]):
            if name in chat.options:
                continue
            values = [entry["options"].get(name) for entry in stored]
            options[name] = _get_common_value(values, f"the template option {name!r}")
            if not self._has_option(name):
                option = format_option(
                    f"Chat(options={{{name!r}: None}})", flag=f"--template-option {name}=null"
                )
                raise OptionError(
                    f"The input was written with the template option {name}={options[name]!r}, "
                    f"which the chat template of {self._name} does not have.",
                    remedy=f"To drop the option, pass {option}.",
                )
        encoder = copy.copy(self)
        encoder._apply_settings(replace(chat, learn=learn, options={**options, **chat.options}))
        return encoder

    def _has_option(self, name: str) -> bool:
        return any(_has_variable(source, name) for source in self._sources)

    def split(self, serialized: str) -> list[str]:
        """Return the JSON conversations that are stored for the JSON conversation `serialized`."""
        if not self.split_turns:
            return [serialized]
        chat = Conversation.parse(serialized)
        prefixes = [
            _select_turn(chat, index).serialize().decode()
            for index, message in enumerate(chat.messages)
            if _is_learned_turn(chat, index) and not is_empty(message)
        ]
        # With no turn to learn, rendering raises the error.
        return prefixes or [serialized]

    def encode(self, column: pa.Array) -> EncodedChats:
        """Encode a column of JSON conversations, each of which is a result of `split`."""
        # Message text that spells a special token must stay text. It is escaped before rendering,
        # so that it differs from the special tokens that the template adds.
        serialized = column.to_pylist()
        escaped_rows: list[int] = []
        if self._escapes:
            has_token = pc.match_substring_regex(column, self._token_pattern.pattern)
            escaped_rows = np.flatnonzero(has_token).tolist()
        for row in escaped_rows:
            serialized[row] = self._token_pattern.sub(
                lambda match: self._escapes[match[0]], serialized[row]
            )
        rendered = self._render([Conversation.parse(text) for text in serialized], column)
        texts = [item.text for item in rendered]
        spans = [item.spans for item in rendered]
        ids, mask = self._encoder.encode(texts, spans)
        if escaped_rows:
            row_ids, row_mask = self._encode_escaped(
                [texts[row] for row in escaped_rows], [spans[row] for row in escaped_rows]
            )
            rows = np.array(escaped_rows)
            ids = ids.replace(rows, row_ids)
            mask = mask.replace(rows, row_mask)
        dropped_counts = np.array([item.dropped_reasoning_count for item in rendered], np.int64)
        return EncodedChats(ids, mask, dropped_counts)

    def _encode_escaped(self, texts: list[str], spans: list[list[Span]]) -> tuple[Column, Column]:
        """Encode rendered texts whose messages contain escaped special tokens."""
        # Swapping restores the messages' text and escapes the template's tokens. A tokenizer whose
        # special tokens are the escaped forms then matches only those of the template.
        swaps = self._escapes | {escaped: token for token, escaped in self._escapes.items()}
        pattern = re.compile("|".join(map(re.escape, swaps)))
        swapped_texts = [pattern.sub(lambda match: swaps[match[0]], text) for text in texts]
        return self._escaped_encoder.encode(swapped_texts, spans)

    def _render(self, chats: Sequence[Conversation], column: pa.Array) -> list[_LearnedText]:
        """Render `chats`, which were parsed from `column`, and select the spans to learn."""
        indices_by_group = defaultdict(list)
        for index, chat in enumerate(chats):
            # A message with only a role and a content has no flag, and the length is cheap to test.
            has_flags = any(len(message) > 2 and _has_flags(message) for message in chat.messages)
            selects_turns = bool(has_flags or chat.prompt or self._learns_last_turn)
            variables_key = repr(chat.chat_template_kwargs)
            group_key = (bool(chat.tools), chat.is_prompt, selects_turns, variables_key)
            indices_by_group[group_key].append(index)

        if self.learn == "all" and any(chat.is_prompt for chat in chats):
            raise OptionError(
                "Some records are only a prompt, of which nothing is learned.",
                remedy=f"Omit {format_option('learn')}.",
            )

        results = {}
        for (has_tools, are_prompts, selects_turns, _), indices in indices_by_group.items():
            group = [chats[index] for index in indices]
            template = self._templates[has_tools]
            variables = group[0].chat_template_kwargs
            if variables:
                template = template.with_variables(variables)
            # Both are generators, so only the one that is advanced renders.
            renderings = template.render(group, selects_turns)
            prompts = template.render_prompts(group)
            for index, chat in zip(indices, group, strict=True):
                try:
                    if chat.chat_template_kwargs:
                        self._check_variables(chat.chat_template_kwargs)
                    if are_prompts:
                        results[index] = _LearnedText(next(prompts), [], 0)
                    else:
                        results[index] = self._select_spans(chat, next(renderings), selects_turns)
                except InputError as error:
                    remedy = _suggest_training_template(template, chat) or error.remedy
                    rejection = RejectedChatError(error.problem, remedy=remedy)
                    rejection.conversation = column[index].as_py()
                    raise rejection from error.__cause__
        return [results[index] for index in range(len(chats))]

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """Raise InputError if a record's template `variables` would have no effect."""
        for name, value in variables.items():
            if not self._has_option(name) and value not in (None, "", [], {}):
                raise InputError(
                    f"The chat template of {self._name} has no option {name!r}, "
                    "which the record's chat_template_kwargs set.",
                    remedy=f"Pass a {TEMPLATE_OPTION} that has it, or "
                    f"{format_option('ignore', 'chat_template_kwargs')}.",
                )

    def _select_spans(
        self, chat: Conversation, rendering: Rendering, selects_turns: bool
    ) -> _LearnedText:
        """Select the spans to learn. Per-message flags are read only if `selects_turns`."""
        text, turns, unlearned_spans, dropped_indices = rendering
        messages = chat.messages
        if self.learn == "all":
            excluded = list(unlearned_spans)
            for index, spans in turns.items():
                if selects_turns and is_learned(messages[index]) is False:
                    excluded += spans
            return _LearnedText(
                text, _subtract_spans([(0, len(text))], excluded), len(dropped_indices)
            )

        if selects_turns:
            indices = [index for index in turns if turns[index] and _is_learned_turn(chat, index)]
            if self._learns_last_turn:
                indices = indices[-1:]
            dropped_indices = [index for index in dropped_indices if index in indices]
        elif len(turns) == 1:
            # A single entry may hold the spans of all turns: see `ChatTemplate.render`.
            indices = list(turns)
        else:
            indices = [index for index in turns if messages[index]["role"] == ASSISTANT]
        spans = [span for index in indices for span in turns[index]]
        if not spans:
            raise InputError(
                f"The chat template of {self._name} leaves nothing to learn in "
                f"{messages!r:.200}. Correct or remove the conversation."
            )
        return _LearnedText(text, _subtract_spans(spans, unlearned_spans), len(dropped_indices))

    @cached_property
    def _encoder(self) -> SpanEncoder:
        return SpanEncoder(self._tokenizer, {})

    @cached_property
    def _escaped_encoder(self) -> SpanEncoder:
        return SpanEncoder(self._tokenizer, self._escapes)

    def __getstate__(self) -> dict[str, Any]:
        # Each process loads its encoders again.
        return {name: value for name, value in vars(self).items() if not name.endswith("_encoder")}


def _warn_of_split_stop(token: str) -> None:
    # A log record does not know which interface was called, so it gives both spellings.
    python_option = render_keywords(_format_added_token(token))
    _log.warning(
        "%s In Python, the flag is %s.", render_flags(describe_split_stop(token)), python_option
    )


def _format_added_token(token: str) -> str:
    keyword = f"Tokenization(added_special_tokens=[{token!r}])"
    return format_option(keyword, flag=f"--add-special-token '{token}'")


def describe_split_stop(token: str) -> str:
    """Return the problem with a stop `token` of several ids, and both of its remedies."""
    return (
        f"The chat template ends each turn with {token}, which is several ids, so generation would "
        f"not stop at it. Write with {_format_added_token(token)} and resize the model's "
        f"embeddings, or set model.generation_config.stop_strings = [{token!r}]."
    )


def get_template_sources(pretrained: Any) -> list[str]:
    """Return a transformers tokenizer's templates for conversations without and with tools."""
    # Any non-empty list of tools selects the "tool_use" template, if the tokenizer has one.
    return [pretrained.get_chat_template(tools=tools) for tools in (None, [{"": 0}])]


def get_template_config(pretrained: Any) -> TemplateConfig:
    """Return a transformers tokenizer's templates and their variables."""
    sources = []
    if pretrained.chat_template:
        sources = get_template_sources(pretrained)
    return TemplateConfig(sources, dict(pretrained.special_tokens_map))


def hash_chat_settings(
    sources: Sequence[str], options: Mapping[str, Any], learn: str, control_tokens: bool
) -> str:
    """Return the hash that manifests store. Appends compare it, so it must not change."""
    settings = [sources, options, learn, control_tokens]
    return compute_hex_hash(json.dumps(settings, default=str).encode())


def _get_common_value(values: Sequence[Any], setting_name: str) -> Any:
    """Return the value that all inputs have for `setting_name`, or raise OptionError."""
    for value in values:
        if value != values[0]:
            raise OptionError(
                f"The inputs were written with different values of {setting_name}: "
                f"{values[0]!r} and {value!r}.",
                remedy="Pass one value for all of them, or write separate datasets.",
            )
    return values[0]


def _escape_token(token: str) -> str:
    return chr(ord(token[0]) + _ESCAPE_OFFSET) + token[1:]


def _has_variable(source: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", source))


def _has_flags(message: Message) -> bool:
    return is_learned(message) is not None or bool(message.get(UNLEARNED_SPANS))


def _is_learned_turn(chat: Conversation, index: int) -> bool:
    """Return the flag of message `index`. By default, the answers after the prompt are learned."""
    message = chat.messages[index]
    flag = is_learned(message)
    if flag is None:
        return message["role"] == ASSISTANT and index >= chat.prompt
    return flag


def _select_turn(chat: Conversation, index: int) -> Conversation:
    """Return `chat` up to the message `index`, which is the only one that it learns."""
    context = []
    for message in chat.messages[:index]:
        # A weight of 1 would override the prompt length.
        if is_learned(message):
            message = {key: value for key, value in message.items() if key != WEIGHT}
        context.append(message)
    return chat._replace(messages=[*context, chat.messages[index]], prompt=index)


def _subtract_spans(spans: list[Span], excluded: Sequence[Span]) -> list[Span]:
    """Return the parts of `spans` that are in no span of `excluded`."""
    for excluded_start, excluded_stop in excluded:
        before = [(start, min(stop, excluded_start)) for start, stop in spans]
        after = [(max(start, excluded_stop), stop) for start, stop in spans]
        spans = [(start, stop) for start, stop in before + after if start < stop]
    return spans


def _suggest_training_template(template: ChatTemplate, chat: Conversation) -> str | None:
    """Return a remedy that names trl's training variant of `template`, if that renders `chat`."""
    path = find_training_template(template.renderer.source)
    if not path or chat.is_prompt:
        return None
    with suppress(InputError):
        next(template.render([chat], needs_turns=True))
        return None  # the template did not cause the error
    try:
        next(template.with_source(path.read_text("utf-8")).render([chat], needs_turns=True))
    except InputError:
        return None
    option = format_option(f"Chat(template={str(path)!r})", flag=f"--chat-template {path}")
    return f"The training template of the trl package renders it: pass {option}."


def _read_template(path: Location) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"The chat template {str(path)!r:.100} cannot be read ({error}). Pass the path of a "
            "UTF-8 Jinja file."
        ) from None
