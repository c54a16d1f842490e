"""Construction of one record's conversation, or of its preference, from its parts."""

import re
from collections.abc import Mapping
from typing import Any

from shardstream.errors import InputError
from shardstream.format.schema import CHOSEN, PROMPT, REJECTED
from shardstream.ingest.chat.content import has_typed_parts, parse_content
from shardstream.ingest.chat.conversation import (
    ASSISTANT,
    MESSAGES,
    REASONING_CONTENT,
    SYSTEM,
    TEMPLATE_KWARGS,
    TOOL_CALLS,
    TOOLS,
    UNLEARNED_SPANS,
    USER,
    WEIGHT,
    Conversation,
    Message,
    is_learned,
    make_message,
)
from shardstream.ingest.chat.key_paths import KeyPath, copy_without_nulls
from shardstream.ingest.chat.messages import has_messages, normalize_messages
from shardstream.ingest.chat.tools import normalize_tools
from shardstream.ingest.chat.values import format_text, is_sequence, parse_serialized
from shardstream.ingest.stats import ReadStats
from shardstream.ingest.unused_keys import format_ignore_option

COMPLETION = "completion"
FUNCTIONS = "functions"
HISTORY = "history"
INPUT = "input"
REASONING = "reasoning"
# Group 1 is an escaped `{{name}}`, and group 2 is the column of a `{name}`.
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")


class ConversationBuilder:
    """Builds the conversations of one record.

    Args:
        record: The value of each part.
        column_names: The column of each part, for errors and unused keys.
        stats: The statistics of the corpus or the writer: see `KeyPath`.
    """

    def __init__(
        self,
        record: Mapping[str, Any],
        column_names: Mapping[str, str],
        stats: ReadStats,
    ) -> None:
        self._record = record
        self._column_names = column_names
        self._stats = stats
        self._tools: list[Any] = []
        self._template_kwargs: dict[str, Any] = {}
        self._prompt_count = 0

    def build(self, templates: Mapping[str, str], has_kto_label: bool) -> list[Conversation]:
        """Return the conversation, or the two sides of a preference.

        Args:
            templates: By role, the text of a turn.
            has_kto_label: Whether the record has a label that judges its last answer.
        """
        record = self._record
        texts = {role: _fill_template(template, record) for role, template in templates.items()}
        self._collect_settings(dict(record), self._column_names)
        history = self._read_history()
        context = history + self._read_prompt(texts)
        system_texts = [text for text in (texts.get(SYSTEM), self._read_system()) if text]
        is_prompt = False
        if CHOSEN in record:
            sides = [
                _prepend_context(context, self._read_turns(part, ASSISTANT))
                for part in (CHOSEN, REJECTED)
            ]
            sides = [_prepend_system(system_texts, side) for side in sides]
            prompt_count = _count_shared_turns(*sides)
        else:
            answers = self._read_answers(context, texts)
            messages = _prepend_system(system_texts, context + answers)
            sides = [messages]
            prompt_count = self._prompt_count
            # A new system message shifts the prompt length that a serialized conversation states.
            if prompt_count:
                prompt_count += len(messages) - len(context) - len(answers)
            # The earlier answers of a prompt are context. Alpaca's history is learned.
            if answers and not history and _find_answers(context):
                prompt_count = len(messages) - len(answers)
            if has_kto_label:
                prompt_count = max(prompt_count, _exclude_earlier_answers(messages, len(answers)))
            self._attach_reasoning(messages)
            # The columns decide this, so a chat that merely lacks its answer is still an error.
            has_answer_part = MESSAGES in record or COMPLETION in record or ASSISTANT in texts
            is_prompt = not has_answer_part or prompt_count == len(messages) > 0
            if is_prompt:
                prompt_count = len(messages)

        for side in sides:
            if is_prompt:
                self._check_prompt(side)
            else:
                _check_has_answer(side, prompt_count)
        tools = self._tools or None
        template_kwargs = self._template_kwargs or None
        return [Conversation(side, tools, prompt_count, template_kwargs) for side in sides]

    def _check_prompt(self, messages: list[Message]) -> None:
        """Raise unless the assistant can answer `messages`, and nothing in them is to learn."""
        roles = [message["role"] for message in messages]
        if not roles or roles[-1] in (SYSTEM, ASSISTANT) or not messages[-1]["content"].strip():
            raise InputError(
                f"the prompt must end with a message to answer. Its roles are {roles!r:.100}.",
                remedy="Correct it or remove it.",
            )
        if self._record.get(REASONING) or any(map(is_learned, messages)):
            raise InputError(
                "the record is only a prompt, but has reasoning or a message to learn.",
                remedy="Remove that, or name the column of the answer.",
            )

    def _get_path(self, part: str) -> KeyPath:
        return KeyPath(self._column_names.get(part, part), self._stats)

    def _collect_settings(self, remaining: dict[str, Any], names: Mapping[str, str]) -> None:
        """Pop the keys that apply to the whole conversation. `names` renames them in errors."""
        for key in (TOOLS, FUNCTIONS):
            raw_tools = remaining.pop(key, None)
            if raw_tools is not None:
                tools = normalize_tools(raw_tools, names.get(key, key))
                self._tools += [tool for tool in tools if tool not in self._tools]
        raw_kwargs = remaining.pop(TEMPLATE_KWARGS, None)
        if raw_kwargs is None:
            return
        template_kwargs = parse_serialized(raw_kwargs)
        if not isinstance(template_kwargs, Mapping | None):
            raise InputError(
                f"{names.get(TEMPLATE_KWARGS, TEMPLATE_KWARGS)} must be a JSON object, got "
                f"{raw_kwargs!r:.120}.",
                remedy="Correct it.",
            )
        self._template_kwargs |= copy_without_nulls(template_kwargs or {})

    def _read_system(self) -> str | None:
        system = self._record.get(SYSTEM)
        # Anthropic's system prompt may be a list of content parts.
        if has_typed_parts(system):
            return parse_content(system, self._get_path(SYSTEM)).text
        return system

    def _read_history(self) -> list[Message]:
        history = parse_serialized(self._record.get(HISTORY))
        if history is None:
            return []
        return normalize_messages(history, self._get_path(HISTORY))

    def _read_prompt(self, texts: Mapping[str, str]) -> list[Message]:
        """Return, in order: the messages, the prompt, and the user template."""
        record = self._record
        context = []
        if MESSAGES in record:
            context += self._read_messages(parse_serialized(record[MESSAGES]), MESSAGES)
        prompt = record.get(PROMPT)
        # Alpaca splits its prompt into `instruction` and an optional `input`.
        if isinstance(prompt, str) and str(record.get(INPUT) or "").strip():
            context.append(make_message(USER, f"{prompt}\n\n{record[INPUT]}"))
        else:
            context += self._read_turns(PROMPT, USER)
        if USER in texts:
            context.append(make_message(USER, texts[USER]))
        return context

    def _read_answers(self, context: list[Message], texts: Mapping[str, str]) -> list[Message]:
        record = self._record
        completion = record.get(COMPLETION)
        prompt = record.get(PROMPT)
        # The answer to a text is a text, even if it looks like JSON.
        if isinstance(completion, str) and isinstance(prompt, str) and not has_messages(prompt):
            answers = [make_message(ASSISTANT, completion)]
        else:
            answers = self._read_turns(COMPLETION, ASSISTANT)
        if ASSISTANT in texts:
            answers.append(make_message(ASSISTANT, texts[ASSISTANT]))
        is_complete = MESSAGES in record and bool(context) and context[-1]["role"] == ASSISTANT
        if not (is_complete and answers and answers[0]["role"] == ASSISTANT) or ASSISTANT in texts:
            return answers
        # Many files repeat the last answer of a complete conversation in a separate column.
        answer = answers[0]
        is_copy = answer["content"].strip() in ("", context[-1]["content"].strip())
        if len(answers) == 1 and is_copy and TOOL_CALLS not in answer:
            return []
        column = self._get_path(COMPLETION).name
        remedy = "Correct the record."
        if self._stats.has_ignore_option:
            remedy = f"Correct the record, or pass {format_ignore_option(column)}."
        raise InputError(
            f"{column} is {completion!r:.60}, but {self._get_path(MESSAGES).name} already ends "
            "with another answer.",
            remedy=remedy,
        )

    def _read_turns(self, part: str, role: str) -> list[Message]:
        """Return the messages of `part` or, if it is plain text, one message from `role`."""
        value = self._record.get(part)
        if value is None:
            return []
        if isinstance(value, str) and has_messages(value):
            value = parse_serialized(value)
        if isinstance(value, Mapping) and MESSAGES not in value:
            value = [value]
        if isinstance(value, Mapping) or is_sequence(value):
            return self._read_messages(value, part)
        return [make_message(role, format_text(value))]

    def _read_messages(self, value: Any, part: str) -> list[Message]:
        """Normalize a list of messages, or an object that has one under `messages`."""
        path = self._get_path(part)
        # This is a record in OpenAI's format, or the JSON of a `Conversation`.
        if isinstance(value, Mapping) and MESSAGES in value:
            remaining = copy_without_nulls(value)
            value = parse_serialized(remaining.pop(MESSAGES))
            if isinstance(remaining.get(PROMPT), int):
                self._prompt_count = remaining.pop(PROMPT)
            self._collect_settings(remaining, {})
            path.report_unused(remaining)
            path = path.join(MESSAGES)
        elif isinstance(value, Mapping):
            value = [value]
        if not is_sequence(value):
            raise TypeError
        raw_messages = list(value)
        # Some toolkits store the tool definitions in the system message.
        if raw_messages and isinstance(raw_messages[0], Mapping):
            first_message = dict(raw_messages[0])
            self._collect_settings(first_message, {})
            raw_messages[0] = first_message
        return normalize_messages(raw_messages, path)

    def _attach_reasoning(self, messages: list[Message]) -> None:
        """Add the record's reasoning column to its last answer."""
        value = self._record.get(REASONING)
        answer_indices = _find_answers(messages)
        if value is None or not answer_indices:
            return
        reasoning = format_text(value)
        answer = messages[answer_indices[-1]]
        # The answer may already have the reasoning, between the tags of its content.
        is_inlined = "</think>" in answer["content"] and reasoning.strip() in answer["content"]
        if is_inlined or not reasoning.strip():
            return
        self._stats.reasoning_keys.add(self._get_path(REASONING).name)
        if answer.setdefault(REASONING_CONTENT, reasoning).strip() != reasoning.strip():
            raise InputError(
                f"{self._get_path(REASONING).name} differs from the {REASONING_CONTENT} of the "
                "last answer.",
                remedy="Remove one.",
            )


def _fill_template(template: str, record: Mapping[str, Any]) -> str:
    def replace_placeholder(match: re.Match[str]) -> str:
        escaped_text, column = match.groups()
        if escaped_text:
            return escaped_text
        key = f"{{{column}}}"
        if key not in record:
            raise InputError(f"there is no column {column!r}. For the text {key}, type {{{key}}}.")
        if record[key] is None:
            return ""
        return format_text(record[key])

    return PLACEHOLDER.sub(replace_placeholder, template)


def _find_answers(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == ASSISTANT]


def _exclude_earlier_answers(messages: list[Message], completion_length: int) -> int:
    """Return the number of messages that are only context for the answer that a label judges.

    That answer is the completion, if the record has one, and otherwise the last assistant message.
    """
    start = len(messages) - completion_length
    if not completion_length:
        start = max(_find_answers(messages), default=0)
    context = messages[:start]
    # A weight of 1 would override the prompt length.
    for message in context:
        if is_learned(message):
            del message[WEIGHT]
    # Without an earlier answer, the conversation keeps the short form that renders fastest.
    return start if _find_answers(context) else 0


def _prepend_context(context: list[Message], side: list[Message]) -> list[Message]:
    # Many files have the prompt both in a separate column and in each side.
    questions = [message["content"].strip() for message in context if message["role"] == USER]
    side_questions = [message["content"].strip() for message in side if message["role"] == USER]
    if not questions or questions[-1] not in side_questions:
        return context + side
    # A side that repeats only the end of the prompt still needs the start.
    if len(side_questions) == 1 and side[0]["role"] == USER:
        roles = [message["role"] for message in context]
        return context[: len(roles) - 1 - roles[::-1].index(USER)] + side
    return side


def _prepend_system(texts: list[str], messages: list[Message]) -> list[Message]:
    """Merge `texts` and any existing system message into one, without duplicates."""
    if not texts:
        return messages
    system_message = make_message(SYSTEM, "")
    if messages and messages[0]["role"] == SYSTEM:
        system_message = dict(messages[0])
        texts = [*texts, system_message["content"]]
        messages = messages[1:]
    if UNLEARNED_SPANS in system_message:
        raise InputError("a partly learned system message cannot be merged with another.")
    system_message["content"] = "\n\n".join(dict.fromkeys(texts))
    return [system_message, *messages]


def _count_shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Return the length of the common prompt. Raise unless only learned answers follow it."""
    # The last message of each side is an answer, even if both are equal.
    max_count = min(len(chosen), len(rejected)) - 1
    count = 0
    while count < max_count and chosen[count] == rejected[count]:
        count += 1
    answers = chosen[count:] + rejected[count:]
    if any(message["role"] != ASSISTANT for message in answers):
        raise InputError(
            f"{CHOSEN} and {REJECTED} diverge at message {count + 1}, and turns other than the "
            f"{ASSISTANT}'s follow, which would be learned. Correct the pair or remove it."
        )
    if any(is_learned(message) is False or UNLEARNED_SPANS in message for message in answers):
        raise InputError(
            f"a turn of {CHOSEN} or {REJECTED}, or a part of one, has the weight 0, but a "
            "preference compares complete answers. Remove the turn or its weight."
        )
    return count


def _check_has_answer(messages: list[Message], prompt_count: int) -> None:
    for message in messages[prompt_count:]:
        if message["role"] != ASSISTANT or is_learned(message) is False:
            continue
        if message["content"].strip() or TOOL_CALLS in message or REASONING_CONTENT in message:
            return
    raise InputError(
        f"the conversation has no {ASSISTANT} message with content to learn. Its roles are "
        f"{[message['role'] for message in messages]!r:.100}.",
        remedy="Correct it or remove it.",
    )
