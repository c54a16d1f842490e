"""Locates each turn of a conversation in the text that a chat template rendered.

A template is an arbitrary program, so the turns are located by rendering a copy with markers around
each message's text (`markers.py`). A turn starts where its generation prompt ends. It stops where
the conversation would stop if that turn were the last.
"""

import re
from collections.abc import Sequence

from shardstream.ingest.chat import ASSISTANT, USER, Conversation
from shardstream.text.chat_renderer import GENERATION_TAGS_REMEDY, SPECIAL_TOKEN, TemplateRenderer
from shardstream.text.markers import MARKER, MarkedText, Span, Turns, add_markers, is_empty

_THINK_TAG = "<think>"
_REASONING_OPENER = re.compile(r"<think>|<\|channel>")
_DEEPSEEK_WITHOUT_THINKING = "<\uff5cAssistant\uff5c></think>"


class TurnLocator:
    """Locates turns in the output of `renderer`."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer = renderer

    def locate_turns(
        self,
        chat: Conversation,
        marked_chat: Conversation,
        marked: MarkedText,
        generation_spans: Sequence[Span],
    ) -> Turns:
        """Return the spans of each message of `chat`, in `marked`, the text of `marked_chat`."""
        turns: Turns = {}
        # No assistant turn may start before an earlier message has ended.
        previous_stop = 0
        for index, message in enumerate(chat.messages):
            if message["role"] != ASSISTANT:
                start = marked.offsets.get(f"{index}s")
                stop = marked.offsets.get(f"{index}e")
                turns[index] = []
                if start is not None and stop is not None:
                    turns[index].append((start, stop))
                previous_stop = max(previous_stop, stop or 0)
            elif marked.find_last_marker(index) is None and not is_empty(message):
                raise self._renderer.make_error(
                    chat, f"leaves out message {index + 1}.", GENERATION_TAGS_REMEDY
                )
            elif self._renderer.has_generation_tags:
                turns[index] = self._select_generation_spans(
                    marked_chat, index, marked, generation_spans, previous_stop
                )
                previous_stop = max([previous_stop, *(stop for _, stop in turns[index])])
            elif not is_empty(message):
                start, _ = self._find_turn_start(marked_chat, index, marked)
                stop = self._find_turn_stop(marked_chat, index, marked)
                if start <= previous_stop:
                    start = previous_stop
                    header = self._renderer.render_assistant_header()
                    if marked.text.startswith(header, start):
                        start += len(header)
                turns[index] = self._exclude_tool_results(marked_chat, index, marked, (start, stop))
                previous_stop = stop
        return turns

    def _exclude_tool_results(
        self, chat: Conversation, index: int, marked: MarkedText, turn_span: Span
    ) -> list[Span]:
        """Split a turn whose tool results are rendered between its calls and its text."""
        call_offset = marked.offsets.get(f"{index}c")
        result_offset = marked.offsets.get(f"{index + 1}e")
        if call_offset is None or result_offset is None:
            return [turn_span]
        offsets = [marked.offsets.get(f"{index}{kind}", -1) for kind in "rs"]
        text_start = min((offset for offset in offsets if offset > result_offset), default=None)
        if text_start is None or result_offset < call_offset:
            return [turn_span]
        # The text may start with a think tag, which precedes the markers.
        opener = MARKER.split(chat.messages[index]["content"])[0].lstrip()
        if marked.text.endswith(opener, 0, text_start):
            text_start -= len(opener)
        # The calls end where the turn would end if it had no text.
        messages = [*chat.messages[:index], {**chat.messages[index], "content": ""}]
        ending = self._renderer.render_tail(
            chat._replace(messages=messages), index + 1, f"{index}c", add_generation_prompt=False
        )
        calls_stop = call_offset + len(_find_common_prefix(ending, marked.text, call_offset))
        return [(turn_span[0], calls_stop), (text_start, turn_span[1])]

    def _find_turn_start(
        self, chat: Conversation, index: int, marked: MarkedText
    ) -> tuple[int, bool]:
        """Return where a turn starts, and whether its complete generation prompt precedes it."""
        text = marked.text
        max_start = min(marked.offsets.get(f"{index}{kind}", len(text)) for kind in "scr")
        # The anchor is the last marker of the preceding messages. The prompt follows it.
        anchor = None
        for previous_index in reversed(range(index)):
            anchor = marked.find_last_marker(previous_index)
            if anchor:
                break
        if anchor is None or marked.offsets[anchor] > max_start:
            # The assistant opens the conversation, so there is no prompt.
            return max_start, False

        anchor_offset = marked.offsets[anchor]
        prompt = self._renderer.render_tail(chat, index, anchor, add_generation_prompt=True)
        common_prefix = _find_common_prefix(prompt, text, anchor_offset)
        if common_prefix == prompt:
            start = anchor_offset + len(prompt)
            # After a tool's result, some templates have no generation prompt but render a header.
            if chat.messages[index - 1]["role"] == "tool":
                header = self._renderer.render_assistant_header()
                if not prompt.endswith(header) and text.startswith(header, start):
                    start += len(header)
            # The two newlines of empty reasoning are one token, which starts in the prompt.
            if prompt.endswith(f"{_THINK_TAG}\n") and text.startswith("\n", start):
                start += 1
        else:
            # The prompt has a reasoning section that differs from this turn's.
            start = anchor_offset + len(_REASONING_OPENER.split(common_prefix)[0])
            header_start = start - _DEEPSEEK_WITHOUT_THINKING.index("</")
            if text.startswith(_DEEPSEEK_WITHOUT_THINKING, max(header_start, 0)):
                start = header_start + len(_DEEPSEEK_WITHOUT_THINKING)
        return min(start, max_start), common_prefix == prompt

    def _find_turn_stop(self, chat: Conversation, index: int, marked: MarkedText) -> int:
        """Return the offset after the token that ends a turn."""
        text = marked.text
        anchor = marked.find_last_marker(index)
        assert anchor
        anchor_offset = marked.offsets[anchor]
        ending = self._renderer.render_tail(chat, index + 1, anchor, add_generation_prompt=False)
        # Some templates always append the generation prompt for another turn.
        header = self._renderer.render_assistant_header()
        if ending != header:
            ending = ending.removesuffix(header)
        if not ending and anchor[-1] == "e":
            raise self._renderer.make_error(
                chat, "does not end the last turn with a token.", GENERATION_TAGS_REMEDY
            )

        common_prefix = _find_common_prefix(ending, text, anchor_offset)
        stop = anchor_offset + len(common_prefix)
        # Some templates end the last turn with a different token, and some add one after it.
        if common_prefix != ending and not self._has_end_token(common_prefix):
            later_starts = [
                offset
                for name, offset in marked.offsets.items()
                if name[-1] == "s" and offset >= stop
            ]
            end_token = SPECIAL_TOKEN.match(text, stop, min(later_starts, default=len(text)))
            # The next answer may follow directly, or after only its header.
            has_end_token = end_token and not header.startswith(end_token[0])
            if not has_end_token and is_continued(chat, index, marked):
                return stop
            if not end_token:
                raise self._renderer.make_error(
                    chat, f"has no token that ends message {index + 1}.", GENERATION_TAGS_REMEDY
                )
            stop = end_token.end()
            if text.startswith("\n", stop):
                stop += 1
        # Generation stops at EOS, so whitespace after it is not learned.
        trimmed_stop = len(text[:stop].rstrip())
        if trimmed_stop in marked.eos_ends:
            return trimmed_stop
        return stop

    def _select_generation_spans(
        self,
        chat: Conversation,
        index: int,
        marked: MarkedText,
        generation_spans: Sequence[Span],
        min_start: int,
    ) -> list[Span]:
        """Return the generation spans that belong to a turn, without its generation prompt."""
        later_markers = (
            f"{later_index}{marker_type}"
            for later_index in range(index + 1, len(chat.messages))
            for marker_type in "rsc"
        )
        later_offsets = (marked.offsets[name] for name in later_markers if name in marked.offsets)
        # A tool's result may be rendered before the text of the turn that called it.
        last_offset = marked.offsets.get(marked.find_last_marker(index) or "", 0)
        next_message_start = min(
            (offset for offset in later_offsets if offset >= last_offset),
            default=len(marked.text) + 1,
        )
        turn_start, has_prompt = self._find_turn_start(chat, index, marked)
        if has_prompt:
            min_start = max(min_start, turn_start)
        return [
            (max(start, min_start), stop)
            for start, stop in generation_spans
            # A span that starts after this message and includes the next one belongs to that.
            if min_start < stop and (start < last_offset or stop <= next_message_start)
        ]

    def _has_end_token(self, text: str) -> bool:
        """Return whether the last special token of `text` is one that ends a plain conversation."""
        tokens = SPECIAL_TOKEN.findall(text)
        if not tokens:
            return False
        question = add_markers({"role": USER, "content": "a"}, 0)
        answer = add_markers({"role": ASSISTANT, "content": "b"}, 1)
        chat = Conversation([question, answer])
        return tokens[-1].strip() in self._renderer.render_tail(
            chat, 2, "1e", add_generation_prompt=False
        )


def is_continued(chat: Conversation, index: int, marked: MarkedText) -> bool:
    """Return whether the assistant's message `index` is rendered directly before another one."""
    text_stop = marked.offsets.get(f"{index}e", -1)
    for later_index in range(index + 1, len(chat.messages)):
        if chat.messages[later_index]["role"] == ASSISTANT:
            return True
        # Some templates render a tool's result before the text of the message that called it.
        if marked.offsets.get(f"{later_index}e", len(marked.text)) > text_stop:
            break
    return False


def _find_common_prefix(expected: str, text: str, offset: int) -> str:
    """Return the common prefix of `expected` and `text[offset:]`, without a partial `<token>`."""
    if text.startswith(expected, offset):
        return expected
    length = 0
    while text.startswith(expected[length], offset + length):
        length += 1
    return re.sub(r"<[^<>\s]*$", "", expected[:length])
