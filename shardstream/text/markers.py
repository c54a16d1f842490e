"""Markers that are inserted into messages, to locate each message in a rendered conversation.

A marker's name is a message index followed by a type letter, such as "3e":

- `s` and `e` mark the start and the end of the message's text.
- `r` marks the start of the message's reasoning.
- `c` follows the function name of the message's last tool call.
- `x` follows an EOS token that came from the template variable `eos_token`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardstream.ingest.chat import ASSISTANT, USER, Message
from shardstream.ingest.chat.conversation import REASONING_CONTENT

Span = tuple[int, int]  # start and stop, in characters
Turns = dict[int, list[Span]]  # by message index
# The number of message texts before an offset, and that offset if all those texts were empty.
_RelativeOffset = tuple[int, int]

# Markers consist of letters and digits, which no template escapes or trims.
MARKER = re.compile(r"QZJ(\d+[secrx])JZQ")
EOS_MARKER = "QZJ0xJZQ"
_THINK_TAG = re.compile("</?think>")
# What precedes the first word of the reasoning in a message's text.
_REASONING_PREFIX = re.compile(r"(?:\s|</?think>)*")
# A think tag, or the text between such tags without its surrounding whitespace.
_SEGMENT = re.compile(r"</?think>|\S(?:(?:(?!</?think>).)*(?!</?think>)\S)?", re.DOTALL)


class MarkedText(NamedTuple):
    """A rendered text with its markers removed.

    Attributes:
        text: The text without markers.
        offsets: By marker name, the offset in `text` of the marker's first occurrence.
        eos_ends: The offset after each EOS token.
    """

    text: str
    offsets: dict[str, int]
    eos_ends: list[int]

    @classmethod
    def parse(cls, rendered: str, messages: Sequence[Message]) -> MarkedText:
        """Extract the markers from `rendered`, the template's output for the marked `messages`."""
        # The pattern has one group, so `parts` alternates between text and marker names.
        parts = MARKER.split(rendered)
        offsets: dict[str, int] = {}
        eos_ends = []
        offset = 0
        for preceding_text, name in zip(parts[::2], parts[1::2], strict=False):
            offset += len(preceding_text)
            if name == "0x":
                eos_ends.append(offset)
            elif name in offsets:
                offsets.setdefault(_rename_repeated_marker(name, messages, offsets), offset)
            else:
                offsets[name] = offset
        return cls("".join(parts[::2]), offsets, eos_ends)

    def find_last_marker(self, message_index: int) -> str | None:
        """Return the name of a message's last marker, or None if the template omitted it."""
        candidates = (f"{message_index}{marker_type}" for marker_type in "ecr")
        names = [name for name in candidates if name in self.offsets]
        return max(names, key=self.offsets.__getitem__, default=None)


def _rename_repeated_marker(name: str, messages: Sequence[Message], offsets: dict[str, int]) -> str:
    """Equal user messages share their markers. Assign a repeat to the next such message."""
    marker_type = name[-1]
    for index, message in enumerate(messages):
        if message == messages[int(name[:-1])] and f"{index}{marker_type}" not in offsets:
            return f"{index}{marker_type}"
    return name


def _make_marker(message_index: int, marker_type: str) -> str:
    return f"QZJ{message_index}{marker_type}JZQ"


def mark_messages(messages: list[Message]) -> list[Message]:
    """Return a copy of `messages` with markers."""
    marked_messages = []
    for index, message in enumerate(messages):
        # Some templates find the last user message by equality, so equal ones must stay equal.
        marker_index = messages.index(message) if message["role"] == USER else index
        marked_messages.append(add_markers(message, marker_index))
    return marked_messages


def add_markers(message: Message, index: int) -> Message:
    """Return a copy of `message` with the markers of message `index`."""
    marked = dict(message)
    content = message.get("content")
    if content:
        marked["content"] = _mark_text(content, message["role"], index)
    if message["role"] == ASSISTANT:
        _mark_reasoning(marked, index)
    calls = message.get("tool_calls")
    if calls:
        function = calls[-1]["function"]
        marked_name = f"{function['name']}{_make_marker(index, 'c')}"
        last_call = {**calls[-1], "function": {**function, "name": marked_name}}
        marked["tool_calls"] = [*calls[:-1], last_call]
    return marked


def list_reasoning_texts(message: Message) -> list[str]:
    """Return the reasoning of `message`: that of its key, and its text before `</think>`."""
    inline_reasoning = (message.get("content") or "").rpartition("</think>")[0]
    texts = [message.get(REASONING_CONTENT) or message.get("reasoning") or ""]
    texts += _THINK_TAG.split(inline_reasoning)
    return [text.strip() for text in texts if text.strip()]


def _mark_reasoning(message: Message, index: int) -> None:
    """Insert the marker before the first word of the reasoning, in place."""
    for key in (REASONING_CONTENT, "reasoning", "content"):
        text = message.get(key)
        if not text:
            continue
        stop = len(text)
        if key == "content":
            stop = text.rfind("</think>")
        prefix = _REASONING_PREFIX.match(text)
        if prefix and prefix.end() < stop:
            message[key] = f"{prefix[0]}{_make_marker(index, 'r')}{text[prefix.end() :]}"


def _mark_text(text: str, role: str, index: int) -> str:
    """Put the markers around the part of `text` that a template keeps."""
    start_marker = _make_marker(index, "s")
    end_marker = _make_marker(index, "e")
    # Templates trim whitespace and remove reasoning, so the markers go inside both.
    reasoning, end_tag, answer = text.rpartition("</think>")
    core = answer.strip()
    if not core:
        if not end_tag or role == ASSISTANT:
            return text
        trimmed = text.rstrip()
        return f"{trimmed}{end_marker}{text[len(trimmed) :]}"
    if role == USER and core.startswith("<tool_response>"):
        # Templates recognize a tool's result by this tag at the start of the text.
        return text.replace("<tool_response>", f"<tool_response>{start_marker}{end_marker}", 1)
    start = len(reasoning) + len(end_tag) + answer.index(core)
    return f"{text[:start]}{start_marker}{core}{end_marker}{text[start + len(core) :]}"


def strip_marked_text(message: Message) -> str:
    """Return all of a marked message that a template could render after its last marker."""
    remainder = (message.get("content") or "").rpartition("JZQ")[2]
    if len(message) == 2:  # only a role and a content
        return remainder
    return repr({**message, "content": remainder})


def locate_content_spans(
    marked: MarkedText, index: int, content: str, spans: Sequence[Span], min_offset: int
) -> list[Span]:
    """Convert `spans` of the `content` of message `index` to spans of the rendered text.

    Templates change the whitespace around think tags, so each segment is located separately,
    from the last one backwards. A segment that is not at or after `min_offset` was omitted.
    """
    text = marked.text
    segments = list(_SEGMENT.finditer(content))
    cursor = marked.offsets.get(f"{index}e")
    if cursor is None:
        # Only reasoning was rendered, which starts at its marker.
        reasoning_start = marked.offsets.get(f"{index}r", len(text))
        cursor = text.find("</think>", reasoning_start) + len("</think>")
    offsets_by_span: list[list[int]] = [[] for _ in spans]
    for segment in reversed(segments):
        offset = text.rfind(segment[0], min_offset, cursor)
        if offset < 0:
            continue
        cursor = offset
        shift = offset - segment.start()
        for (start, stop), offsets in zip(spans, offsets_by_span, strict=True):
            if start < segment.end() and segment.start() < stop:
                offsets += max(start, segment.start()) + shift, min(stop, segment.end()) + shift
    return [(min(offsets), max(offsets)) for offsets in offsets_by_span if offsets]


def is_empty(message: Message) -> bool:
    """Return whether a message has no text, reasoning or tool calls to mark."""
    return add_markers(message, 0) == message


class Outline(NamedTuple):
    """What a template renders around the message texts, for one sequence of roles.

    Attributes:
        separators: The template's text before, between and after the message texts.
        turns: By message index, the start and the stop of each span of the turn.
    """

    separators: list[str]
    turns: dict[int, list[tuple[_RelativeOffset, _RelativeOffset]]]

    @classmethod
    def from_marked_text(
        cls, marked: MarkedText, turns: Turns, message_count: int
    ) -> Outline | None:
        """Return None if a text is omitted or reordered, or if a turn's edge is inside a text."""
        edges = [0]
        for index in range(message_count):
            edges += [marked.offsets.get(f"{index}s", -1), marked.offsets.get(f"{index}e", -1)]
        edges.append(len(marked.text))
        if edges != sorted(edges):
            return None
        text_spans = list(zip(edges[1::2], edges[2::2], strict=False))
        turn_edges = {edge for spans in turns.values() for span in spans for edge in span}
        if any(start < edge < stop for start, stop in text_spans for edge in turn_edges):
            return None

        def to_relative(offset: int) -> _RelativeOffset:
            text_lengths = [stop - start for start, stop in text_spans if stop <= offset]
            return len(text_lengths), offset - sum(text_lengths)

        separator_spans = zip(edges[::2], edges[1::2], strict=True)
        separators = [marked.text[start:stop] for start, stop in separator_spans]
        relative_turns = {
            index: [(to_relative(start), to_relative(stop)) for start, stop in spans]
            for index, spans in turns.items()
        }
        return cls(separators, relative_turns)

    def find_turns(self, text: str, messages: Sequence[Message]) -> Turns | None:
        """Return the turns, or None unless `text` equals this outline filled with `messages`."""
        parts = [self.separators[0]]
        cumulative_lengths = [0]
        for message, separator in zip(messages, self.separators[1:], strict=True):
            parts += message["content"], separator
            cumulative_lengths.append(cumulative_lengths[-1] + len(message["content"]))
        if "".join(parts) != text:
            return None
        return {
            index: [
                (cumulative_lengths[start_count] + start, cumulative_lengths[stop_count] + stop)
                for (start_count, start), (stop_count, stop) in spans
            ]
            for index, spans in self.turns.items()
        }


def can_use_outline(messages: Sequence[Message]) -> bool:
    """Return whether all messages are plain texts, which a template is unlikely to change."""
    for message in messages:
        text = message["content"]
        if len(message) > 2 or type(text) is not str or not text or text[0] == "<":
            return False
        if text[0].isspace() or text[-1].isspace() or "think>" in text:
            return False
    return True
