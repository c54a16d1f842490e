"""Chat tokenizers and templates give the results of transformers, without importing it."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from shardstream import Chat, Tokenization
from shardstream.text import chat_tokenizer
from shardstream.text.byte_level import SPLIT_PATTERNS
from shardstream.text.files import TokenizerFiles
from shardstream.text.jinja import render_conversations
from shardstream.text.loading import load_chat
from shardstream.text.specs import make_added_token
from tests.processes import run_process
from tests.support import read_samples

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
DIGITS = {"type": "Digits", "individual_digits": True}
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "Is 12 é?"}, {"role": "assistant", "content": "In 2024."}]


@pytest.fixture(autouse=True)
def _verify_installed_release(monkeypatch):
    monkeypatch.setattr(chat_tokenizer, "VERIFIED_RELEASE", "")


def save_tokenizer(directory, model_type, spec_options=(), **config_options):
    tokens = [make_added_token("<|endoftext|>", 4, True), make_added_token("<|end|>", 5, True)]
    tokens.append(make_added_token("<think>", 6, False))
    steps = [DIGITS, {**BYTE_LEVEL, "use_regex": True}]
    spec = {
        "version": "1.0",
        "added_tokens": tokens,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {"a": 0, "Ġ": 1, "Ġa": 2, "1": 3},
            "merges": ["Ġ a"],
        },
        **dict(spec_options),
    }
    config = {
        "added_tokens_decoder": {
            token["id"]: {key: token[key] for key in token if key != "id"} for token in tokens
        },
        "eos_token": "<|end|>",
        "chat_template": TEMPLATE,
        **config_options,
    }
    (directory / "tokenizer.json").write_text(json.dumps(spec))
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (directory / "config.json").write_text(json.dumps({"model_type": model_type}))


def is_loaded_directly(source):
    return bool(chat_tokenizer.load_chat_tokenizer(TokenizerFiles(str(source))))


def check_matches_transformers(source):
    results = []
    for tokenizer in (source, AutoTokenizer.from_pretrained(str(source))):
        encoder, chat_encoder = load_chat("input_ids", Tokenization(tokenizer), Chat())
        stored = (encoder.tokenizer.name, encoder.tokenizer.data, encoder.field)
        results.append((*stored, chat_encoder.provenance, chat_encoder._special_tokens))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("class_name", "model_type"),
    [
        (class_name, model_type)
        for class_name, tokenizer_class in chat_tokenizer.CLASSES.items()
        for model_type in tokenizer_class.model_types
    ],
)
def test_each_class_is_reproduced_to_the_byte(tmp_path, class_name, model_type):
    save_tokenizer(tmp_path, model_type, tokenizer_class=class_name, add_bos_token=True)
    assert is_loaded_directly(tmp_path)
    check_matches_transformers(tmp_path)


def test_saved_tokenizer_with_a_template_file_and_a_prefix_is_reproduced(tmp_path):
    split = {"type": "Split", "pattern": {"Regex": SPLIT_PATTERNS[1]}, "behavior": "Isolated"}
    steps = [{**split, "invert": False}, {**BYTE_LEVEL, "use_regex": False}]
    spec_options = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": {"type": "BertProcessing", "cls": ["<|end|>", 5], "sep": ["1", 3]},
    }
    save_tokenizer(tmp_path, "qwen3", spec_options, tokenizer_class="Qwen2Tokenizer")
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert is_loaded_directly(tmp_path / "saved")
    check_matches_transformers(tmp_path / "saved")


@pytest.mark.parametrize(
    ("model_type", "config_options"),
    [
        (None, {}),
        ("qwen2", {}),
        ("llama", {"add_prefix_space": True}),
        ("llama", {"pad_token": "<new>"}),
        ("llama", {"eos_token": "<think>"}),
        ("llama", {"image_token": "<|end|>"}),
        ("llama", {"added_tokens_decoder": {}}),
        ("llama", {"chat_template": [{"name": "default", "template": TEMPLATE}]}),
    ],
)
def test_other_configurations_are_left_to_transformers(tmp_path, model_type, config_options):
    save_tokenizer(tmp_path, model_type, tokenizer_class="GPT2Tokenizer", **config_options)
    assert not is_loaded_directly(tmp_path)
    check_matches_transformers(tmp_path)


def test_a_class_that_changes_ids_is_left_to_another_release(tmp_path, monkeypatch):
    monkeypatch.setattr(chat_tokenizer, "VERIFIED_RELEASE", "4.0.")
    save_tokenizer(tmp_path, "llama", tokenizer_class="GPT2Tokenizer")
    assert not is_loaded_directly(tmp_path)


def test_command_writes_the_ids_of_apply_chat_template_without_transformers(tmp_path):
    file = tmp_path / "chats.jsonl"
    file.write_text(json.dumps({"messages": MESSAGES}))
    program = (
        "import sys; from shardstream.cli.app import app; "
        "from shardstream.text import byte_level, chat_tokenizer; "
        "byte_level.MIN_BYTES_PER_TOKEN = 0; chat_tokenizer.VERIFIED_RELEASE = ''; "
        "app(sys.argv[1:], standalone_mode=False); "
        "assert 'gigatoken' in sys.modules and not {'torch', 'transformers'} & set(sys.modules)"
    )
    arguments = ["write", tmp_path / "out", "--input", file, "--tokenizer", SMOL]
    run_process(sys.executable, "-c", program, *arguments)
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(MESSAGES)["input_ids"]
    assert read_samples(tmp_path / "out")[0]["input_ids"] == expected
    check_matches_transformers(SMOL)


def test_templates_render_the_text_and_spans_of_transformers():
    call = {"type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": 1}}}
    messages = [
        MESSAGES[0],
        {"role": "assistant", "content": "", "reasoning": "Think.", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
        {**MESSAGES[1], "reasoning_content": "Again."},
    ]
    function = {"name": "f", "description": "<é>", "parameters": {"properties": {}}}
    variables = {"eos_token": "</s>", "bos_token": "<s>", "tools": [{"function": function}]}
    directory = Path(find_spec("trl").origin).parent / "chat_templates"
    for name in ("qwen3_training", "gptoss_training", "llama3_1", "glm4moe_training"):
        source = (directory / f"{name}.jinja").read_text()
        expected = render_jinja_template(
            [messages], chat_template=source, return_assistant_tokens_mask=True, **variables
        )
        assert render_conversations(source, [messages], variables, records_spans=True) == expected


def test_templates_get_only_the_restricted_dict_and_namespace():
    source = "{% set n = namespace(dict(a=1), self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}"
    assert render_conversations(source + "{{ dict.fromkeys('b') }}", [[]], {})[0] == [
        "3{'b': None}"
    ]
    for source in (
        "{{ namespace(_a=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
        "{{ dict.clear({}) }}",
    ):
        with pytest.raises(TemplateError):
            render_conversations(source, [[]], {})
