"""Every style of conversation becomes one normal form, which loses no key."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from shardstream import InputError
from shardstream.ingest.chat import Conversation, assemble_chats, find_chat_parts
from shardstream.ingest.stats import ReadStats


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def make_part(text, **keys):
    return {"type": "text", "text": text, **keys}


def normalize(record, stats=None, field="messages"):
    columns = {name: [value] for name, value in record.items()}
    chats, _ = assemble_chats(columns, find_chat_parts(columns), "line {}".format, stats=stats)
    return Conversation.parse(chats[field][0].as_py())


PLAIN = [user("Sky?"), assistant("Blue."), user("Grass?"), assistant("Green.")]
TEXTS = [message["content"] for message in PLAIN]
FUNCTION = {"name": "look", "arguments": {"at": "sky", "zoom": None}}
CALL = {"type": "function", "id": "c00010000", "function": FUNCTION}
DEFINITION = {"name": "look", "parameters": {"type": "object", "properties": {"at": {}}}}
TOOL = {"type": "function", "function": DEFINITION}


def rename_turns(role_key, content_key, roles):
    return [{role_key: role, content_key: text} for role, text in zip(roles, TEXTS, strict=True)]


STYLES = {
    "aliases under role": rename_turns("role", "content", ["human", "gpt", "Human", "bot"]),
    "aliases under from": rename_turns("from", "content", ["user", "model", "human", "AI"]),
    "speakers": rename_turns("speaker", "text", ["prompter", "chatbot", "USER:", "assistant"]),
    "parts": [{**m, "content": [make_part(m["content"][:2]), m["content"][2:]]} for m in PLAIN],
    "turn pairs": [
        {"human": "Sky?", "assistant": "Blue."},
        {"input": "Grass?", "output": "Green."},
    ],
    "lists of two": [TEXTS[:2], TEXTS[2:]],
    "JSON": json.dumps(PLAIN),
    "JSON items": [json.dumps(message) for message in PLAIN],
    "Python literal": repr(PLAIN),
    "NumPy": np.array([{**message, "name": None} for message in PLAIN]),
}


@pytest.mark.parametrize("style", STYLES)
def test_styles_have_the_same_normal_form(style):
    assert normalize({"messages": STYLES[style]}) == Conversation(PLAIN)


def make_detail(start, last, is_learned):
    return {"begin_offset": start, "end_offset": last, "train": is_learned}


ANSWERS = {
    "loss_weight": (assistant("Red.", loss_weight=0.0), assistant("Red.", weight=0)),
    "train_detail": (
        assistant("Red. Blue!", train_detail=[make_detail(0, 3, False), make_detail(5, 8, True)]),
        assistant("Red. Blue!", unlearned_spans=[[0, 5], [9, 10]]),
    ),
    "part flags": (
        assistant([make_part("Blue"), make_part(" red", train=False), make_part(".", weight=1)]),
        assistant("Blue red.", unlearned_spans=[[4, 8]]),
    ),
    "a part overrides its turn": (
        assistant([make_part("Red. "), make_part("Blue.", train=True)], train=False),
        assistant("Red. Blue.", weight=1, unlearned_spans=[[0, 5]]),
    ),
    "no learned part": (
        assistant([make_part("Red.", loss_weight=0)]),
        assistant("Red.", weight=0),
    ),
    "reasoning": (
        assistant("Blue.", thinking="Up."),
        assistant("Blue.", reasoning_content="Up."),
    ),
    "reasoning part": (
        assistant([{"type": "thinking", "thinking": "Up."}, {"type": "text", "value": "Blue."}]),
        assistant("Blue.", reasoning_content="Up."),
    ),
    "function_call": (
        assistant("Wait.", function_call={**FUNCTION, "arguments": repr(FUNCTION["arguments"])}),
        assistant("Wait.", tool_calls=[CALL]),
    ),
    "call part": (
        assistant([{"type": "tool_use", "name": "look", "input": FUNCTION["arguments"]}]),
        assistant("", tool_calls=[CALL]),
    ),
    "reasoning before a call": (
        {"from": "function_call", "value": f"<think>\nUp.\n</think>\n\n{json.dumps(FUNCTION)}"},
        assistant("", reasoning_content="Up.", tool_calls=[CALL]),
    ),
    "tagged call": (
        {"from": "function_call", "value": f"Wait.\n<tool_call>{json.dumps(FUNCTION)}</tool_call>"},
        assistant("Wait.", tool_calls=[CALL]),
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_flags_reasoning_and_calls_are_normalized_idempotently(name):
    raw_answer, expected = ANSWERS[name]
    chat = normalize({"messages": [PLAIN[0], raw_answer, *PLAIN[2:]]})
    assert chat.messages == [PLAIN[0], expected, *PLAIN[2:]]
    assert normalize({"messages": chat.serialize().decode()}) == chat


def test_a_legacy_function_result_refers_to_its_call():
    result = {"role": "function", "content": {"color": "blå"}}
    chat = normalize({"messages": [PLAIN[0], assistant(None, function_call=FUNCTION), result]})
    expected = {"role": "tool", "content": '{"color": "blå"}', "tool_call_id": CALL["id"]}
    assert chat.messages[2] == {**expected, "name": "look"}


COLUMNS = {
    "response": ({"messages": PLAIN[:3], "response": "Green."}, Conversation(PLAIN, prompt=3)),
    "output": ({"messages": PLAIN[:1], "output": "Blue."}, Conversation(PLAIN[:2])),
    "repeated answer": ({"messages": PLAIN, "response": "Green.\n"}, Conversation(PLAIN)),
    "functions": ({"messages": PLAIN, "functions": [DEFINITION]}, Conversation(PLAIN, [TOOL])),
    "tools and functions": (
        {"messages": PLAIN, "tools": [TOOL], "functions": json.dumps([DEFINITION])},
        Conversation(PLAIN, [TOOL]),
    ),
    "template variables": (
        {"messages": PLAIN, "chat_template_kwargs": '{"enable_thinking": false}'},
        Conversation(PLAIN, chat_template_kwargs={"enable_thinking": False}),
    ),
    "reasoning": (
        {"prompt": "Sky?", "completion": "Blue.", "reasoning": "Up."},
        Conversation([PLAIN[0], assistant("Blue.", reasoning_content="Up.")]),
    ),
    "kto_tag": ({"messages": PLAIN, "kto_tag": False}, Conversation(PLAIN, prompt=3)),
    "label and weight": (
        {"messages": [PLAIN[0], assistant("Blue.", weight=1), *PLAIN[2:]], "label": 1},
        Conversation(PLAIN, prompt=3),
    ),
    "score": ({"messages": PLAIN, "label": 1.0}, Conversation(PLAIN)),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_columns_complete_the_conversation(name):
    record, expected = COLUMNS[name]
    assert normalize(record) == expected
    assert normalize({"messages": expected.serialize().decode()}) == expected


@pytest.mark.parametrize(
    ("prompt", "start"), [(" Grass?\n", 2), ([*PLAIN[:2], user("Grass? ")], 0)]
)
def test_a_prompt_that_the_sides_repeat_occurs_once(prompt, start):
    record = {"prompt": prompt, "chosen": PLAIN[2:], "rejected": [PLAIN[2], assistant("Red.")]}
    assert normalize(record, field="chosen").messages == PLAIN[start:]


def test_arrow_nulls_are_removed_and_json_values_are_decoded():
    arguments = pa.array([json.dumps(FUNCTION["arguments"])], pa.json_())
    calls = pa.StructArray.from_arrays([pa.array(["look"]), arguments], ["name", "arguments"])
    answers = pa.StructArray.from_arrays(
        [pa.array(["assistant"]), pa.nulls(1), calls], ["role", "content", "function_call"]
    )
    tools = pa.array(
        [[{"name": "a", "parameters": {"x": 1}}, {"name": "b", "parameters": {"y": 2}}]]
    )
    columns = {"prompt": pa.array(["Sky?"]), "completion": answers, "tools": tools}
    chats, _ = assemble_chats(columns, find_chat_parts(columns), str)
    chat = Conversation.parse(chats["messages"][0].as_py())
    assert chat.messages[1]["tool_calls"][0]["function"] == FUNCTION
    assert [tool["function"]["parameters"] for tool in chat.tools] == [{"x": 1}, {"y": 2}]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (assistant([{"type": "image_url", "image_url": {"url": "a.png"}}]), "type 'image_url'"),
        ({"role": "tool", "content": [{"type": "input_audio"}]}, "type 'input_audio'"),
        (assistant("Blue.", audio={"id": "a"}), "'messages.audio' is not used"),
        (assistant([make_part("Blue.", score=2)]), "'messages.content.score' is not used"),
        (assistant("Blue.", loss_weight=0.5), "messages.loss_weight must be 0 or 1"),
        (assistant("Blue.", weight=1, train=False), "same meaning"),
        (assistant("Blue.", reasoning="Up.", thinking="Down."), "same meaning"),
        (assistant("Blue.", train_detail=[make_detail(5, 9, True)]), "5 characters"),
        (assistant([{"type": "reasoning", "text": "Up.", "train": 0}, "Blue."]), "Only text"),
        (assistant("", function_call={"name": "look", "arguments": "{at"}), "arguments must be"),
        ({"role": "gpt4", "content": "Blue."}, "messages.role is 'gpt4'"),
    ],
)
def test_unusable_messages_raise_with_their_location(answer, message):
    with pytest.raises(InputError, match=f"line 0: .*{message}"):
        normalize({"messages": [PLAIN[0], answer, *PLAIN[2:]]})


def test_a_second_different_answer_raises():
    with pytest.raises(InputError, match=r"response is 'Red.', but messages already ends"):
        normalize({"messages": PLAIN, "response": "Red."})


def test_a_custom_role_with_a_weight_is_kept():
    messages = [{"role": "document", "content": "Air.", "weight": 0}, *PLAIN]
    assert normalize({"messages": messages}).messages == messages


def iter_objects(value):
    """Yield the objects whose keys are structure. Those of arguments are data."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in ("arguments", "input")]
    if isinstance(value, list):
        for item in value:
            yield from iter_objects(item)


def test_an_unknown_key_at_any_depth_is_listed_or_raises():
    rng = random.Random(0)
    styles = [STYLES[name] for name in ("aliases under from", "parts", "turn pairs")]
    styles += [[PLAIN[0], answer, *PLAIN[2:]] for pair in ANSWERS.values() for answer in pair]
    for style in styles * 4:
        messages = json.loads(json.dumps(style))
        expected = normalize({"messages": messages})
        target = rng.choice(list(iter_objects(messages)))
        target["trace_id"] = "a1"
        stats = ReadStats()
        assert normalize({"messages": messages}, stats) == expected
        assert [name.rpartition(".")[2] for name in stats.ignored_keys] == ["trace_id"]
        target["reward"] = 0.5
        with pytest.raises(InputError, match=r"\.reward' is not used"):
            normalize({"messages": messages}, stats)
