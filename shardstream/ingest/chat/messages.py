"""Conversion of a list of messages, in any style, to the normal form.

Each function pops the keys that it consumes from a copy of its object, and reports the remainder.
Values are indexed without validation, so a malformed structure raises a built-in error, which
`assemble_chats` reports with the record's location.
"""

import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from shardstream.errors import InputError
from shardstream.ingest.chat.content import (
    Content,
    has_typed_parts,
    merge_spans,
    parse_content,
    parse_train_detail,
    pop_loss_flag,
    split_tool_results,
)
from shardstream.ingest.chat.conversation import (
    ASSISTANT,
    MESSAGES,
    REASONING_CONTENT,
    SYSTEM,
    TOOL,
    TOOL_CALLS,
    UNLEARNED_SPANS,
    USER,
    WEIGHT,
    Message,
    make_message,
)
from shardstream.ingest.chat.key_paths import KeyPath, copy_without_nulls
from shardstream.ingest.chat.tools import ToolCall, normalize_calls, parse_call_turn
from shardstream.ingest.chat.values import (
    format_text,
    is_sequence,
    parse_serialized,
    starts_with_object,
)

REASONING_KEYS = (REASONING_CONTENT, "reasoning", "thinking")
_FUNCTION_CALL = "function_call"
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_DETAIL_KEYS = ("train_detail", "training_detail")
# Chat templates read these keys, which identify a message or control its delimiters.
_TEMPLATE_KEYS = ("tool_call_id", "name", "recipient", "end_turn", "prefix", "wo_eos")
_ROLES = {
    SYSTEM: SYSTEM,
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "chatbot", "model", "ai"), ASSISTANT),
    **dict.fromkeys((TOOL, "observation", "function", "function_response", "tool_response"), TOOL),
    **dict.fromkeys((_FUNCTION_CALL, "tool_call"), _FUNCTION_CALL),
    # Templates render these roles differently from `system` and `tool`.
    **{role: role for role in ("developer", "ipython", "environment")},
}
# The keys of a turn pair, in which each key is the role of its value.
_PAIR_ROLES = {
    **{key: role for key, role in _ROLES.items() if role in (SYSTEM, USER, ASSISTANT)},
    **dict.fromkeys(("input", "instruction", "prompt", "query", "question"), USER),
    **dict.fromkeys(("output", "response", "completion", "answer"), ASSISTANT),
}


def is_turn_pair(keys: Collection[str]) -> bool:
    """Return whether an object with these keys is unambiguously a question and its answer."""
    names = {str(key).casefold() for key in keys}
    return bool(names & {USER, "human"} and names & {ASSISTANT, "gpt", "bot"})


def has_messages(value: Any) -> bool:
    """Return whether `value` is a message or a list of messages, either of them serialized."""
    if isinstance(value, str):
        if not starts_with_object(value):
            return False
        text = value
        value = None
        with suppress(ValueError, RecursionError):
            value = parse_serialized(text)
        # Truncated messages must fail as messages, and not be tokenized as text.
        if value is None:
            return text.lstrip().startswith("[") and any(
                f"{quote}{key}{quote}:" in text for quote in "\"'" for key in ("role", "from")
            )
    if isinstance(value, Mapping) and MESSAGES in value:
        value = value[MESSAGES]
    is_list = is_sequence(value) and len(value) > 0
    if is_list:
        value = value[0]
    if not isinstance(value, Mapping):
        return False
    # A text may be JSON with the same keys, such as a person's role or a flight's origin.
    role = str(value.get("role", value.get("from"))).casefold()
    if role in _ROLES:
        return not value.keys().isdisjoint((*_CONTENT_KEYS, TOOL_CALLS, _FUNCTION_CALL))
    has_message_keys = {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    return is_list and (has_message_keys or is_turn_pair(value))


def ends_with_answer(value: Any) -> bool:
    """Return whether `value`, for which `has_messages` is true, ends with the assistant's turn."""
    with suppress(ValueError, RecursionError, LookupError, AttributeError, TypeError):
        message = parse_serialized(parse_serialized(value)[-1])
        role = next((message[key] for key in _ROLE_KEYS if key in message), ASSISTANT)
        return _ROLES.get(str(role).casefold(), ASSISTANT) in (ASSISTANT, _FUNCTION_CALL)
    return True


def normalize_messages(raw_messages: Any, path: KeyPath) -> list[Message]:
    """Return a normalized copy of `raw_messages`, whose items are messages or turn pairs."""
    if not is_sequence(raw_messages):
        raise TypeError
    messages: list[Message] = []
    # Calls that had no id. Their results have none either, and are matched with them in order.
    unanswered_calls: list[ToolCall] = []
    for item in raw_messages:
        # This is the most frequent item that is not yet normalized: ShareGPT's text message.
        if type(item) is dict and len(item) == 2 and type(item.get("value")) is str:
            role = _ROLES.get(item.get("from", ""))
            if role in (SYSTEM, USER, ASSISTANT):
                messages.append({"role": role, "content": item["value"]})
                continue
        item = parse_serialized(item)
        if is_sequence(item):
            question, answer = item
            item = {USER: question, ASSISTANT: answer}
        if item.keys().isdisjoint(_ROLE_KEYS):
            messages += _split_turn_pair(copy_without_nulls(item), path)
            continue
        for raw_message in split_tool_results(item, path):
            remaining = copy_without_nulls(raw_message)
            message, generated_calls = _normalize_message(remaining, len(messages), path)
            if generated_calls:
                unanswered_calls = generated_calls
            elif message["role"] == TOOL and unanswered_calls:
                call = unanswered_calls.pop(0)
                message.setdefault("tool_call_id", call["id"])
                message.setdefault("name", call["function"]["name"])
            messages.append(message)
    return messages


def _split_turn_pair(remaining: dict[str, Any], path: KeyPath) -> list[Message]:
    keys_by_role: dict[str, list[str]] = {SYSTEM: [], USER: [], ASSISTANT: []}
    for key in remaining:
        if key.casefold() in _PAIR_ROLES:
            keys_by_role[_PAIR_ROLES[key.casefold()]].append(key)
    if not (keys_by_role[USER] and keys_by_role[ASSISTANT]):
        raise ValueError
    messages = []
    for role, keys in keys_by_role.items():
        content = path.pop_synonyms(remaining, keys)
        if content is None and role == SYSTEM:
            continue
        turn = {"role": role, "content": "" if content is None else content}
        # The reasoning and the flags of a pair belong to its answer.
        if role == ASSISTANT:
            turn = remaining | turn
        messages.append(_normalize_message(turn, 0, path)[0])
    return messages


def _normalize_message(
    remaining: dict[str, Any], index: int, path: KeyPath
) -> tuple[Message, list[ToolCall]]:
    """Return the normalized message at `index`, and those of its calls whose id is generated."""
    # Any further role or content key is reported as unused.
    role_key = next((key for key in _ROLE_KEYS if key in remaining), "role")
    content_key = next((key for key in _CONTENT_KEYS if key in remaining), "content")
    raw_role = remaining.pop(role_key)
    raw_content = remaining.pop(content_key, None)
    flag = None
    # Most messages have only a role and a content.
    if remaining:
        # These keys are optional, so the user may discard them.
        path.remove_ignored(remaining, (*REASONING_KEYS, *_DETAIL_KEYS))
        flag = pop_loss_flag(remaining, path)
        for key in REASONING_KEYS:
            if remaining.get(key):
                path.report_reasoning(key)
    role = _normalize_role(raw_role, flag, path.join(role_key))
    content = _read_content(raw_content, role, path.join(content_key))
    if role == _FUNCTION_CALL:
        role = ASSISTANT
    message = make_message(role, content.text)

    if content.reasoning:
        # A reasoning key beside reasoning parts must repeat them.
        remaining[content_key] = content.reasoning
    reasoning = None
    if remaining:
        reasoning = path.pop_synonyms(remaining, (*REASONING_KEYS, content_key))
    if reasoning is not None:
        message[REASONING_CONTENT] = format_text(reasoning)

    calls = content.calls
    if _FUNCTION_CALL in remaining:
        calls += normalize_calls(remaining.pop(_FUNCTION_CALL), path.join(_FUNCTION_CALL))
    # Some templates require ids, of 9 characters.
    generated_calls = [call for call in calls if "id" not in call]
    for call_index, call in enumerate(generated_calls):
        call["id"] = f"c{index:04d}{call_index:04d}"
    if TOOL_CALLS in remaining:
        listed_calls = normalize_calls(remaining.pop(TOOL_CALLS), path.join(TOOL_CALLS))
        # Logs of OpenAI's API may have a call in both the old and the new key.
        if [call["function"] for call in calls] == [call["function"] for call in listed_calls]:
            calls = []
            generated_calls = []
        calls += listed_calls
    if calls:
        message[TOOL_CALLS] = calls
    elif raw_content is None and reasoning is None:
        raise ValueError  # a template would render "None"

    if flag is not None:
        message[WEIGHT] = int(flag)
    if remaining or content.flagged_spans or content.other_flags:
        _apply_part_flags(message, content, remaining, path)
        for key in _TEMPLATE_KEYS:
            if key in remaining:
                message[key] = remaining.pop(key)
        path.report_unused(remaining)
    return message, generated_calls


def _normalize_role(raw_role: str, flag: bool | None, path: KeyPath) -> str:
    role = _ROLES.get(raw_role)
    if role is None:
        role = _ROLES.get(unicodedata.normalize("NFKC", raw_role).strip(" .:").lower())
    if role is not None:
        return role
    # An unknown name for the assistant would silently leave its turns out of the loss.
    if flag is None:
        raise InputError(
            f"{path.name} is {raw_role!r:.60}, so it is unclear whether the message is learned.",
            remedy=f"Rename the role to {SYSTEM}, {USER}, {ASSISTANT} or {TOOL}. If the template "
            f"knows this role, give the message a {WEIGHT} of 0 or 1.",
        )
    return raw_role


def _read_content(raw_content: Any, role: str, path: KeyPath) -> Content:
    if role == _FUNCTION_CALL:
        reasoning, text, calls = parse_call_turn(raw_content, path)
        if not calls:
            raise ValueError
        return Content(text, reasoning, calls)
    if raw_content is None:
        return Content()
    # A tool may return any JSON value.
    if role not in (SYSTEM, USER, ASSISTANT) and not has_typed_parts(raw_content):
        return Content(format_text(raw_content))
    return parse_content(raw_content, path)


def _apply_part_flags(
    message: Message, content: Content, remaining: dict[str, Any], path: KeyPath
) -> None:
    """Set the weight and the unlearned spans of `message`. A part's flag overrides the turn's."""
    default_flag = bool(message.get(WEIGHT, message["role"] == ASSISTANT))
    text_length = len(content.text)
    spans = [(int(start), int(stop)) for start, stop in remaining.pop(UNLEARNED_SPANS, ())]
    if not all(0 <= start <= stop <= text_length for start, stop in spans):
        raise ValueError
    part_flags = [*(flag for _, flag in content.flagged_spans), *content.other_flags]
    has_part_flags = any(flag is not None for flag in part_flags)
    details = path.pop_synonyms(remaining, _DETAIL_KEYS)
    has_details = details is not None and len(details) > 0
    if not (spans or has_part_flags or has_details):
        return
    if has_details:
        spans += parse_train_detail(details, text_length, path.join(_DETAIL_KEYS[0]))
    for span, flag in content.flagged_spans:
        if flag is False or (flag is None and not default_flag and not has_details):
            spans.append(span)
    spans = merge_spans(spans)

    # Reasoning and calls have no ranges, so they follow the flag of the whole message.
    other_flags = {default_flag if flag is None else flag for flag in content.other_flags}
    if not other_flags and (REASONING_CONTENT in message or TOOL_CALLS in message):
        other_flags = {default_flag}
    has_learned_text = sum(stop - start for start, stop in spans) < text_length
    is_message_learned = has_learned_text or True in other_flags
    if is_message_learned and False in other_flags:
        raise InputError(
            f"{path.name} has a message that is learned, except for its reasoning or a tool call. "
            "Only text can be excluded from a learned message.",
            remedy="Give those parts the same flag.",
        )
    if is_message_learned != default_flag:
        message[WEIGHT] = int(is_message_learned)
    if is_message_learned and spans:
        message[UNLEARNED_SPANS] = spans
