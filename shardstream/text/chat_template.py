"""Renders conversations with a chat template, and verifies that no content is lost."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shardstream.errors import InputError, format_option
from shardstream.ingest.chat import ASSISTANT, SYSTEM, Conversation
from shardstream.ingest.chat.conversation import REASONING_CONTENT, UNLEARNED_SPANS
from shardstream.text.chat_checks import (
    find_call_problem,
    find_mask_problem,
    find_tool_problem,
    find_unlearned_reasoning,
    has_answer,
    has_reasoning,
)
from shardstream.text.chat_renderer import (
    GENERATION_TAGS_REMEDY,
    MAX_CACHE_ENTRIES,
    PLAIN_CHAT,
    SPECIAL_TOKEN,
    TEMPLATE_OPTION,
    TemplateRenderer,
)
from shardstream.text.chat_turns import TurnLocator, is_continued
from shardstream.text.chat_variants import iter_variants
from shardstream.text.markers import (
    MarkedText,
    Outline,
    Span,
    Turns,
    can_use_outline,
    locate_content_spans,
    mark_messages,
)

# A writer replaces this remedy with the option that ignores the key, if it can find the record.
REMOVE_REASONING = "omit the key that holds the reasoning"


class Rendering(NamedTuple):
    """A rendered conversation.

    Attributes:
        text: The template's output.
        turns: By message index, the spans of each turn. For a message that is not the
            assistant's, the span of its text.
        unlearned_spans: The spans of `text` that the messages' `unlearned_spans` refer to.
        dropped_reasoning: The indices of the messages whose reasoning the template omitted
            because later messages follow.
    """

    text: str
    turns: Turns
    unlearned_spans: Sequence[Span] = ()
    dropped_reasoning: Sequence[int] = ()


class ChatTemplate:
    """A Jinja chat template.

    Args:
        renderer: Runs the template.
        added_tokens: The texts that the tokenizer always encodes as one id.
        allows_split_stop: Accept a stop token that is not in `added_tokens`.
    """

    def __init__(
        self,
        renderer: TemplateRenderer,
        added_tokens: Collection[str],
        allows_split_stop: bool = False,
    ) -> None:
        self.renderer = renderer
        self._locator = TurnLocator(renderer)
        self._added_tokens = added_tokens
        self._allows_split_stop = allows_split_stop
        self._split_stop_token: str | None = None
        self._outline_by_roles: dict[tuple[str, ...], Outline | None] = {}
        self._checked_prompt_roles: set[tuple[str, ...]] = set()

    def with_variables(self, variables: Mapping[str, Any]) -> ChatTemplate:
        """Return a copy in which `variables` override those of this template."""
        return self._derive(self.renderer.source, {**self.renderer.variables, **variables})

    def with_source(self, source: str) -> ChatTemplate:
        """Return the template `source`, with the same variables and tokenizer."""
        return self._derive(source, self.renderer.variables)

    def _derive(self, source: str, variables: Mapping[str, Any]) -> ChatTemplate:
        renderer = TemplateRenderer(source, self.renderer.name, variables)
        return ChatTemplate(renderer, self._added_tokens, self._allows_split_stop)

    def find_split_stop_token(self) -> str | None:
        """Return the token that ends a plain turn, if `allows_split_stop` let it be several ids."""
        with suppress(InputError):  # the template may require another form of conversation
            self._render_with_turns(PLAIN_CHAT, needs_turns=True)
        return self._split_stop_token

    def render(self, chats: Sequence[Conversation], needs_turns: bool) -> Iterator[Rendering]:
        """Yield each conversation's rendering, or raise InputError when reaching an invalid one.

        If `needs_turns` is false, a template with generation tags may assign all of its spans to
        the last message.
        """
        # Fast path: render plain conversations once, and reuse the outline of their roles.
        plain_indices = [
            index
            for index, chat in enumerate(chats)
            if not chat.tools and can_use_outline(chat.messages)
        ]
        text_by_index: dict[int, str] = {}
        # After a failure, the slow path raises an error that names the conversation.
        with suppress(Exception):
            texts = self.renderer.run_template([chats[index].messages for index in plain_indices])[
                0
            ]
            text_by_index = dict(zip(plain_indices, texts, strict=True))

        for index, chat in enumerate(chats):
            turns = None
            if index in text_by_index:
                roles = tuple([message["role"] for message in chat.messages])
                outline = self._outline_by_roles.get(roles)
                if outline:
                    turns = outline.find_turns(text_by_index[index], chat.messages)
            if turns:
                yield Rendering(text_by_index[index], turns)
            else:
                yield self._render_first_variant(chat, needs_turns)

    def render_prompts(self, chats: Sequence[Conversation]) -> Iterator[str]:
        """Yield each conversation's text with the generation prompt, or raise as `render` does."""
        plain_indices = [
            index
            for index, chat in enumerate(chats)
            if not chat.tools and can_use_outline(chat.messages)
        ]
        text_by_index: dict[int, str] = {}
        # After a failure, the slow path raises an error that names the conversation.
        with suppress(Exception):
            conversations = [chats[index].messages for index in plain_indices]
            texts, _ = self.renderer.run_template(conversations, add_generation_prompt=True)
            text_by_index = dict(zip(plain_indices, texts, strict=True))
        for index, chat in enumerate(chats):
            text = text_by_index.get(index)
            # Fast path: a plain conversation whose texts are all in the result needs no markers.
            if text and all(message["content"].strip() in text for message in chat.messages):
                roles = tuple([message["role"] for message in chat.messages])
                if roles not in self._checked_prompt_roles:
                    text = self._render_prompt(chat)
                if len(self._checked_prompt_roles) < MAX_CACHE_ENTRIES:
                    self._checked_prompt_roles.add(roles)
                yield text
            else:
                yield self._render_prompt(chat)

    def _render_prompt(self, chat: Conversation) -> str:
        errors = []
        for messages in iter_variants(chat.messages, self.renderer.source):
            variant = chat._replace(messages=messages)
            marked_chat = chat._replace(messages=mark_messages(messages))
            try:
                text, _ = self.renderer.render_text(variant, add_generation_prompt=True)
                marked = self.renderer.render_marked(marked_chat, add_generation_prompt=True)
                self._check_messages_rendered(variant, marked_chat, marked)
                self._check_calls_rendered(variant, text, {})
            except InputError as error:
                errors.append(error)
                continue
            if chat.tools:
                self._check_tools_rendered(variant, text)
            return text
        raise next((error for error in errors if not error.__cause__), errors[0])

    def _render_first_variant(self, chat: Conversation, needs_turns: bool) -> Rendering:
        """Render the first representation of the messages that the template accepts."""
        errors = []
        for messages in iter_variants(chat.messages, self.renderer.source):
            variant = chat._replace(messages=messages)
            try:
                rendering = self._render_with_turns(variant, needs_turns)
            except InputError as error:
                errors.append(error)
                continue
            if chat.tools:
                self._check_tools_rendered(variant, rendering.text)
            return rendering
        # An exception inside the template may only mean that it expects another representation.
        raise next((error for error in errors if not error.__cause__), errors[0])

    def _render_with_turns(self, chat: Conversation, needs_turns: bool) -> Rendering:
        text, generation_spans = self.renderer.render_text(
            chat, return_assistant_tokens_mask=self.renderer.has_generation_tags
        )
        messages = chat.messages
        marked_chat = chat._replace(messages=mark_messages(messages))
        marked = self.renderer.render_marked(marked_chat)
        if self.renderer.has_generation_tags and not any(
            start < stop for start, stop in generation_spans
        ):
            raise self.renderer.make_error(
                chat, "leaves nothing to learn. Correct its generation tags."
            )
        self._check_messages_rendered(chat, marked_chat, marked)
        dropped_reasoning = self._find_dropped_reasoning(chat, marked_chat, marked)
        # Offsets in the marked rendering apply to `text` only if the markers changed nothing else.
        if marked.text != text:
            if needs_turns or not self.renderer.has_generation_tags:
                raise self.renderer.make_error(
                    chat, "changes the text of a message.", GENERATION_TAGS_REMEDY
                )
            self._check_calls_rendered(chat, text, {})
            return Rendering(text, {len(messages) - 1: generation_spans}, (), dropped_reasoning)

        turns = self._locator.locate_turns(chat, marked_chat, marked, generation_spans)
        self._check_calls_rendered(chat, text, turns)
        self._check_stop_tokens(chat, marked, turns)
        problem = find_unlearned_reasoning(marked, turns)
        if problem:
            option = format_option(
                "Chat(options={'enable_thinking': True})",
                flag="--template-option enable_thinking=true",
            )
            remedy = (
                f"Turn on its thinking mode, as with {option}, or pass another {TEMPLATE_OPTION}."
            )
            raise self.renderer.make_error(chat, problem, remedy)
        problem = find_mask_problem(marked, messages, turns)
        if problem:
            raise self.renderer.make_error(chat, problem, GENERATION_TAGS_REMEDY)
        has_capacity = len(self._outline_by_roles) < MAX_CACHE_ENTRIES
        if not chat.tools and can_use_outline(messages) and has_capacity:
            roles = tuple(message["role"] for message in messages)
            self._outline_by_roles[roles] = Outline.from_marked_text(marked, turns, len(messages))
        unlearned_spans = self._locate_unlearned_spans(chat, marked, turns)
        return Rendering(text, turns, unlearned_spans, dropped_reasoning)

    def _locate_unlearned_spans(
        self, chat: Conversation, marked: MarkedText, turns: Turns
    ) -> list[Span]:
        located = []
        for index, message in enumerate(chat.messages):
            spans = message.get(UNLEARNED_SPANS)
            if not (spans and turns.get(index)):
                continue
            content = message["content"] or ""
            text_start = marked.offsets.get(f"{index}s", 0)
            text_stop = marked.offsets.get(f"{index}e", 0)
            answer = content.rpartition("</think>")[2].strip()
            if answer not in marked.text[text_start:text_stop]:
                raise self.renderer.make_error(
                    chat,
                    f"changes the text of message {index + 1}, so its unlearned parts cannot be "
                    "located.",
                    GENERATION_TAGS_REMEDY,
                )
            located += locate_content_spans(marked, index, content, spans, turns[index][0][0])
        return located

    def _check_messages_rendered(
        self, chat: Conversation, marked_chat: Conversation, marked: MarkedText
    ) -> None:
        """Raise InputError if the template omits an input message or a tool call."""
        for index, message in enumerate(chat.messages):
            has_markers = marked_chat.messages[index] != message
            if has_markers and message["role"] != ASSISTANT and f"{index}e" not in marked.offsets:
                omitted = f"the {message['role']} message"
            elif message.get("tool_calls") and f"{index}c" not in marked.offsets:
                omitted = "the tool calls of message"
            else:
                continue
            raise self.renderer.make_error(
                chat,
                f"leaves out {omitted} {index + 1}.",
                f"Pass a {TEMPLATE_OPTION} that renders such messages, or remove those "
                "conversations.",
            )

    def _find_dropped_reasoning(
        self, chat: Conversation, marked_chat: Conversation, marked: MarkedText
    ) -> list[int]:
        """Return the indices of the turns that are complete only while they are the last one.

        Raise InputError if the template omits a turn's text or reasoning even then.
        """
        indices = []
        for index, message in enumerate(chat.messages):
            if message["role"] != ASSISTANT:
                continue
            if has_answer(marked, message, index) and has_reasoning(marked, message, index):
                continue
            marked_as_last = self.renderer.render_marked(
                marked_chat._replace(messages=marked_chat.messages[: index + 1])
            )
            # gpt-oss treats the text beside a tool call as reasoning.
            marked_answer = marked_as_last if message.get("tool_calls") else marked
            if not has_answer(marked_answer, message, index):
                omitted = "text"
            elif not has_reasoning(marked_as_last, message, index):
                omitted = "reasoning"
            else:
                indices.append(index)
                continue
            alternative = f"remove the {omitted} from the data"
            if omitted == "reasoning" and REASONING_CONTENT in message:
                alternative = REMOVE_REASONING
            raise self.renderer.make_error(
                chat,
                f"leaves out the {omitted} of message {index + 1}.",
                f"Pass a {TEMPLATE_OPTION} that renders it, such as one of "
                f"trl/chat_templates/*_training.jinja, or {alternative}.",
            )
        return indices

    def _check_calls_rendered(self, chat: Conversation, text: str, turns: Turns) -> None:
        """Raise InputError unless each tool call is in its turn or, lacking that, in `text`."""
        for index, message in enumerate(chat.messages):
            if not message.get("tool_calls"):
                continue
            turn_text = "".join(text[start:stop] for start, stop in turns.get(index, ()))
            problem = find_call_problem(turn_text or text, message, index)
            if problem:
                remedy = f"Pass a {TEMPLATE_OPTION} that renders such calls, or remove them."
                raise self.renderer.make_error(chat, problem, remedy)

    def _check_tools_rendered(self, chat: Conversation, text: str) -> None:
        """Raise InputError if the tool definitions do not reach the rendered `text`."""
        tools = chat.tools or ()
        system_text = "".join(m["content"] for m in chat.messages if m["role"] == SYSTEM)
        functions = [tool.get("function", tool) for tool in tools]
        names = [str(function.get("name") or function.get("type")) for function in functions]
        # The user may have described the tools in the system message instead.
        if all(name in system_text for name in names):
            return
        problem = find_tool_problem(text, tools)
        text_without_tools, _ = self.renderer.render_text(
            chat._replace(tools=None), add_generation_prompt=chat.is_prompt
        )
        if text_without_tools == text:
            problem = (
                "has no place for the tools, so the model would learn to call functions that are "
                "not in its input."
            )
        if problem:
            raise self.renderer.make_error(
                chat,
                problem,
                f"Pass a {TEMPLATE_OPTION} that renders tools, or put them in the system message, "
                f"with {format_option('system', 'Tools: {tools}')}.",
            )

    def _check_stop_tokens(self, chat: Conversation, marked: MarkedText, turns: Turns) -> None:
        """Raise InputError unless each turn of the assistant includes a stop token of one id."""
        for index, spans in turns.items():
            anchor = marked.find_last_marker(index)
            if chat.messages[index]["role"] != ASSISTANT or not (anchor and spans):
                continue
            if is_continued(chat, index, marked):
                continue
            ending = marked.text[marked.offsets[anchor] : spans[-1][1]]
            tokens = [token.strip() for token in SPECIAL_TOKEN.findall(ending)]
            # The set lookup only avoids scanning thousands of added tokens.
            if any(token in self._added_tokens for token in tokens):
                continue
            if any(token in ending for token in self._added_tokens if token.strip()):
                continue
            if not tokens:
                raise self.renderer.make_error(
                    chat,
                    f"does not end message {index + 1} with a token that is learned, so the model "
                    "would never learn to stop.",
                    GENERATION_TAGS_REMEDY,
                )
            self._split_stop_token = tokens[-1]
            if not self._allows_split_stop:
                option = format_option(
                    f"Tokenization(added_special_tokens=[{tokens[-1]!r}])",
                    flag=f"--add-special-token '{tokens[-1]}'",
                )
                raise self.renderer.make_error(
                    chat,
                    f"ends message {index + 1} with {tokens[-1]}, which is not one token of the "
                    "tokenizer, so generation could not stop at it.",
                    f"Pass {option} and resize the model's embeddings, or pass a "
                    f"{TEMPLATE_OPTION} that ends each turn with eos_token.",
                )
