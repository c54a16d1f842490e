"""Renders chat templates to the same text as transformers, which takes seconds to import."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from shardstream.ingest.chat import Message
from shardstream.text.markers import Span

# Templates read a message's reasoning under one of these keys. The first has priority.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_DEFAULT_VARIABLES = {"tools": None, "documents": None, "add_generation_prompt": False}
# The output so far, and the generation spans in it.
_recording: ContextVar[tuple[list[str], list[Span]] | None] = ContextVar("recording", default=None)


class _GenerationTag(Extension):
    """Implements `{% generation %}`, which marks the text to learn."""

    tags = {"generation"}  # noqa: RUF012  (as the base class declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_record_span"), [], [], body, lineno=line_number)

    def _record_span(self, caller: Callable[[], str]) -> str:
        text = caller()
        recording = _recording.get()
        if recording:
            chunks, spans = recording
            start = sum(map(len, chunks))
            spans.append((start, start + len(text)))
        return text


class _DictFactory:
    """Replaces `dict`, whose unbound methods would bypass the sandbox's checks of instances."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> dict[Any, Any]:
        return dict(*arguments, **keywords)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _PublicNamespace(Namespace):
    """Replaces `namespace`, on which a template could otherwise define Python's special names."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*arguments, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute must not start with '_', got {name!r}")
        Namespace.__setitem__(self, name, value)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)


def _format_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=128)
def _compile_template(source: str) -> Template:
    # A template comes with a downloaded model, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _format_json
    environment.globals.update(raise_exception=_raise_template_error, strftime_now=_format_now)
    environment.globals.update(dict=_DictFactory(), namespace=_PublicNamespace)
    return environment.from_string(source)


def _convert_to_data(value: Any) -> Any:
    """Return a variable's value as built-in data, so that a template can call no user's method."""
    if isinstance(value, np.generic):
        value = value.item()
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {key: _convert_to_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_to_data, value))
    if isinstance(value, tuple):
        return tuple(map(_convert_to_data, value))
    # An enum's member becomes its value.
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"a template option must be JSON data, got a {type(value).__name__}")


def _copy_reasoning(message: Message) -> Message:
    """Return `message` with its reasoning under the keys that templates read."""
    for key in _REASONING_KEYS:
        reasoning = message.get(key)
        if reasoning is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def render_conversations(
    source: str,
    conversations: Sequence[Sequence[Message]],
    variables: Mapping[str, Any],
    records_spans: bool = False,
) -> tuple[list[str], list[list[Span]]]:
    """Return each conversation's text and, if `records_spans`, the spans of its generation tags."""
    template = _compile_template(source)
    # `Template.render` would merge the globals again for each conversation.
    shared_variables = {**template.globals, **_DEFAULT_VARIABLES, **_convert_to_data(variables)}
    texts = []
    spans_by_conversation = []
    for messages in conversations:
        all_variables = {**shared_variables, "messages": list(map(_copy_reasoning, messages))}
        output = template.root_render_func(template.new_context(all_variables, shared=True))
        if not records_spans:
            texts.append("".join(output))
            continue
        chunks: list[str] = []
        spans: list[Span] = []
        with _recording.set((chunks, spans)):
            # `_GenerationTag` reads `chunks` while the template runs.
            for chunk in output:
                chunks.append(chunk)
        texts.append("".join(chunks))
        spans_by_conversation.append(spans)
    return texts, spans_by_conversation
