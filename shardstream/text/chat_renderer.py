"""Runs a Jinja chat template, on conversations with or without markers."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardstream.errors import InputError, format_option
from shardstream.ingest.chat import ASSISTANT, USER, Conversation, Message
from shardstream.text.chat_variants import convert_to_parts
from shardstream.text.markers import (
    EOS_MARKER,
    MARKER,
    MarkedText,
    Span,
    add_markers,
    mark_messages,
    strip_marked_text,
)
lazy from shardstream.text.jinja import render_conversations

# Text that looks like a special token, such as <|im_end|> or [/INST].
SPECIAL_TOKEN = re.compile(r"\s*(?:<[^<>\s]+>|\[[A-Z_/]+\])")
MAX_CACHE_ENTRIES = 4096
TEMPLATE_OPTION = format_option("Chat(template=FILE)", flag="--chat-template FILE")
GENERATION_TAGS_REMEDY = (
    f"Pass {TEMPLATE_OPTION}, with {{% generation %}} tags around the assistant's turns and the "
    "tokens that end them. The trl package has one for most models: "
    "trl/chat_templates/*_training.jinja."
)


PLAIN_CHAT = Conversation([{"role": USER, "content": "a"}, {"role": ASSISTANT, "content": "b"}])


class TemplateRenderer:
    """Renders one template with fixed variables.

    Args:
        source: The template's text.
        name: The tokenizer or file that it came from, for error messages.
        variables: The tokenizer's special tokens, and the user's template options.
    """

    def __init__(self, source: str, name: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        self.name = name
        self.variables = dict(variables)
        self.has_generation_tags = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        self._tail_cache: dict[tuple[Any, ...], str] = {}

    def render_assistant_header(self) -> str:
        """Return the generation prompt, without the token that ends the user's message."""
        chat = Conversation([add_markers({"role": USER, "content": "a"}, 0)])
        prompt = self.render_tail(chat, 1, "0e", add_generation_prompt=True)
        end_token = SPECIAL_TOKEN.match(prompt)
        if not end_token:
            return ""
        return prompt[end_token.end() :].lstrip()

    def render_tail(
        self, chat: Conversation, message_count: int, anchor: str, add_generation_prompt: bool
    ) -> str:
        """Return the text after the marker `anchor`, rendering `message_count` messages."""
        messages = chat.messages[:message_count]
        anchor_index = int(anchor[:-1])
        # The key excludes the messages' texts, so that conversations share entries.
        roles = tuple(message["role"] for message in messages)
        remainders = map(strip_marked_text, messages[max(anchor_index - 1, 0) :])
        key = (roles, anchor, add_generation_prompt, bool(chat.tools), *remainders)
        if key not in self._tail_cache:
            marked = self.render_marked(
                chat._replace(messages=messages), add_generation_prompt=add_generation_prompt
            )
            if anchor not in marked.offsets:
                raise self.make_error(
                    chat, f"leaves out message {anchor_index + 1}.", GENERATION_TAGS_REMEDY
                )
            if len(self._tail_cache) >= MAX_CACHE_ENTRIES:
                self._tail_cache.clear()
            self._tail_cache[key] = marked.text[marked.offsets[anchor] :]
        return self._tail_cache[key]

    def render_marked(self, chat: Conversation, **options: Any) -> MarkedText:
        eos_token = self.variables.get("eos_token")
        if eos_token:
            options["eos_token"] = eos_token + EOS_MARKER
        text, _ = self.render_text(chat, **options)
        return MarkedText.parse(text, chat.messages)

    def render_text(self, chat: Conversation, **options: Any) -> tuple[str, list[Span]]:
        """Return one conversation's text, and the spans of its generation tags if requested."""
        try:
            [text], spans = self.run_template([chat.messages], tools=chat.tools, **options)
        except Exception as error:  # a template can raise any exception
            raise self.make_error(
                chat,
                f"raises an error: {str(error).rstrip('.')}.",
                f"Correct or remove the conversation, or pass another {TEMPLATE_OPTION}.",
            ) from error
        return text, spans[0] if spans else []

    def run_template(
        self,
        conversations: list[list[Message]],
        return_assistant_tokens_mask: bool = False,
        **options: Any,
    ) -> tuple[list[str], list[list[Span]]]:
        if self._requires_parts:
            conversations = list(map(convert_to_parts, conversations))
        variables = self.variables | options
        return render_conversations(
            self.source, conversations, variables, records_spans=return_assistant_tokens_mask
        )

    @cached_property
    def _requires_parts(self) -> bool:
        """Whether the template renders a text only if it is in a list of content parts."""

        def renders_texts(messages: list[Message]) -> bool:
            try:
                [text], _ = render_conversations(self.source, [messages], self.variables)
            except Exception:  # a template can raise any exception
                return False
            return {"0s", "1s"} <= set(MARKER.findall(text))

        messages = mark_messages(PLAIN_CHAT.messages)
        return not renders_texts(messages) and renders_texts(convert_to_parts(messages))

    def make_error(self, chat: Conversation, problem: str, remedy: str = "") -> InputError:
        description = MARKER.sub("", repr(chat.messages))
        return InputError(
            f"In the conversation {description:.200}, the chat template of {self.name} {problem}",
            remedy=remedy,
        )
