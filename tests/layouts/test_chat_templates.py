"""Every template that trl ships, against transformers' rendering and trl's training templates."""

import json
import os
import random
import re
from functools import cache
from importlib.util import find_spec
from itertools import compress, count, product
from pathlib import Path

import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from shardstream import Chat, InputError
from shardstream.text.chat import ChatEncoder, get_template_config
from shardstream.text.json_tokenizer import JsonTokenizer
from shardstream.text.spans import SpanEncoder

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))
ROUND_COUNT = int(os.environ.get("SHARDSTREAM_TEST_ROUNDS", "1"))
# Each piece of content is a unique word, whose prefix tells what it is.
WORD = re.compile(r"(?:Input|Answer|Thought|Argument)\d+x")


@cache
def load_tokenizers():
    """Return a tokenizer that has the templates' control tokens, as their models' do."""
    library = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = "".join(file.read_text() for file in TEMPLATES)
    pattern = (
        r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|</?(?:think|s|assistant|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
    )
    library.add_tokens(sorted(set(re.findall(pattern, text))))
    library.eos_token = "<|endoftext|>"
    library.bos_token = "<repo_name>"
    library.chat_template = None
    tokenizer = JsonTokenizer(library.backend_tokenizer.to_str().encode(), "library")
    return library, tokenizer, SpanEncoder(tokenizer, {})


def make_conversation(rng, has_tools, has_reasoning):
    """Return random messages and tools."""
    numbers = count()

    def make_text(prefix):
        return f"{prefix}{next(numbers)}x" + rng.choice(["", "", " é😀", ".\n", ' "a"\n\nb'])

    def make_answer(content):
        message = {"role": "assistant", "content": content}
        if has_reasoning and rng.random() < 0.4:
            message["content"] = f"<think>\n{make_text('Thought')}\n</think>\n\n{content}"
        elif has_reasoning:
            message["reasoning_content"] = make_text("Thought")
        return message

    tools = None
    if has_tools:
        properties = {"city": {"type": "string", "description": "Where"}}
        parameters = {"type": "object", "properties": properties}
        function = {"name": "sky", "description": make_text("Input"), "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    messages = []
    # Some templates reject a system message, and none may reject a plain conversation.
    if (has_tools or has_reasoning) and rng.random() < 0.3:
        messages.append({"role": "system", "content": make_text("Input")})
    for turn_index in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": make_text("Input")})
        if has_tools and (turn_index == 0 or rng.random() < 0.3):
            calls = []
            for _ in range(rng.choice([1, 1, 2])):
                function = {"name": "sky", "arguments": {"city": make_text("Argument")}}
                call_id = f"call{next(numbers):05d}"
                calls.append({"id": call_id, "type": "function", "function": function})
            messages.append(make_answer(rng.choice(["", make_text("Answer")])))
            messages[-1]["tool_calls"] = calls
            for call in calls:
                result = {"role": "tool", "content": make_text("Input")}
                messages.append({**result, "tool_call_id": call["id"], "name": "sky"})
        messages.append(make_answer(make_text("Answer")))
    return messages, tools


def encode_chat(template, messages, tools):
    """Return the ids, the mask, and the number of turns whose reasoning was dropped."""
    library, tokenizer, span_encoder = load_tokenizers()
    encoder = ChatEncoder(
        get_template_config(library), tokenizer, Chat(template), control_tokens=True
    )
    encoder._encoder = span_encoder  # reloading would take most of the time
    # The second of two equal plain conversations takes the fast path.
    copy_count = 1 if tools else 2
    texts = [json.dumps({"messages": messages, "tools": tools})] * copy_count
    *columns, dropped_counts = encoder.encode(pa.array(texts))
    rows = [[c.slice(n, n + 1).values.tolist() for c in columns] for n in range(copy_count)]
    assert rows[0] == rows[-1]
    return *rows[0], dropped_counts[0]


def convert_message(message, inlines_reasoning, serializes_arguments, empty_content):
    message = dict(message)
    if inlines_reasoning and "reasoning_content" in message:
        reasoning = message.pop("reasoning_content").strip()
        message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
    if serializes_arguments and "tool_calls" in message:
        message["tool_calls"] = json.loads(json.dumps(message["tool_calls"]))
        for call in message["tool_calls"]:
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return {**message, "content": message["content"] or empty_content}


def iter_reference_encodings(template, messages, tools):
    """Yield the ids and the mask of `apply_chat_template`, for each form of the same messages."""
    source = template.read_text()
    has_generation_tags = bool(re.search(r"{%-?\s*generation", source))
    forms = []
    for options in product([False, True], [False, True], ["", None]):
        form = [convert_message(message, *options) for message in messages]
        if form not in forms:
            forms.append(form)
    forms.append([{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages])
    for form in forms:
        try:
            encoded = load_tokenizers()[0].apply_chat_template(
                form,
                tools=tools,
                chat_template=source,
                return_assistant_tokens_mask=has_generation_tags,
            )
        except Exception:
            yield [], None
        else:
            yield encoded["input_ids"], encoded.get("assistant_masks")


def find_words(ids):
    return set(WORD.findall(load_tokenizers()[0].decode(list(ids))))


def check_refusal(template, messages, tools, error):
    """A refusal needs a reason: transformers fails too, loses content, or does not learn it."""
    assert "Chat(template=" in str(error)
    if template.stem.startswith("glm") and "training" not in template.stem:
        return  # these have no token that ends a turn
    words = set(WORD.findall(repr([messages, tools])))
    ids, mask = next(iter_reference_encodings(template, messages, tools))
    is_lost = words - find_words(ids)
    is_unlearned = mask and "Thought" in str(words - find_words(compress(ids, mask)))
    assert is_lost or is_unlearned, error
    assert tools or "Thought" in str(words), error


def check_conversation(template, messages, tools):
    library = load_tokenizers()[0]
    words = set(WORD.findall(repr([messages, tools])))
    try:
        ids, mask, dropped_count = encode_chat(template, messages, tools)
    except InputError as error:
        check_refusal(template, messages, tools, error)
        return

    references = iter_reference_encodings(template, messages, tools)
    assert any(ids == reference_ids for reference_ids, _ in references)
    rendered_words = find_words(ids)
    incomplete = [m for m in messages if set(WORD.findall(repr(m))) - rendered_words]
    assert len(incomplete) == dropped_count
    assert messages[-1] not in incomplete
    # gpt-oss treats the text beside a call as reasoning.
    droppable = ("Thought", "Answer") if template.stem.startswith("gptoss") else "Thought"
    assert all(word.startswith(droppable) for word in words - rendered_words)

    expected_words = {word for word in rendered_words if not word.startswith("Input")}
    assert find_words(compress(ids, mask)) == expected_words
    runs = [run.span() for run in re.finditer("1+", "".join(map(str, mask)))]
    control_ids = library.added_tokens_decoder.keys()
    # Here, the text after a tool's result runs into the next answer.
    if template.stem.startswith("diffusion_gemma") and tools:
        runs = runs[-1:]
    assert all(control_ids & set(ids[stop - 2 : stop]) for _, stop in runs)

    # This variant, if trl has one, marks the learned text with {% generation %}.
    training_template = template.with_stem(f"{template.stem}_training")
    if training_template.exists():
        training_ids, training_mask = next(
            iter_reference_encodings(training_template, messages, tools)
        )
        # Outside their thinking mode, some training templates do not learn the reasoning.
        if training_ids == ids and find_words(compress(ids, training_mask)) == expected_words:
            assert mask == training_mask


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda file: file.stem)
def test_random_conversations_get_the_right_ids_and_mask_or_a_refusal(template):
    rng = random.Random(template.stem)
    for _ in range(ROUND_COUNT):
        check_conversation(template, *make_conversation(rng, False, False))
        check_conversation(template, *make_conversation(rng, False, True))
        check_conversation(template, *make_conversation(rng, True, rng.random() < 0.5))
