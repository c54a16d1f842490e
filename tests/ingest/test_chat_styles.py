"""The normal form reaches the ids and the mask, from a `Corpus` and from `Writer.write`."""

import json

import pytest

from shardstream import Chat, Corpus, InputError, Writer
from tests.ingest.test_instructions import END_OF_TURN, decode_learned, load_reference_tokenizer
from tests.ingest.test_normal_form import (
    CALL,
    DEFINITION,
    FUNCTION,
    PLAIN,
    STYLES,
    TOOL,
    assistant,
    make_detail,
    make_part,
)
from tests.layouts.test_chat_templates import TEMPLATE_DIRECTORY
from tests.support import read_samples, write_samples

DETAILS = [make_detail(0, 3, False), make_detail(4, 9, True)]
CORRECTED_PARTS = [make_part("Red.", train=False), make_part(" Blue.")]
CORRECTED = [PLAIN[0], assistant("Red. Blue.")]
THOUGHT_CALL = {"from": "function_call", "value": f"<think>Up.</think>{json.dumps(FUNCTION)}"}
CALL_TEXT = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"
# Each case is a record, the keywords of `apply_chat_template`, and the texts of the learned turns.
CASES = {
    "qwen2_5": [
        ({"messages": STYLES["aliases under role"]}, {"conversation": PLAIN}, ["Blue.", "Green."]),
        ({"messages": STYLES["parts"]}, {"conversation": PLAIN}, ["Blue.", "Green."]),
        ({"messages": PLAIN[:3], "response": "Green."}, {"conversation": PLAIN}, ["Green."]),
        (
            {"messages": [PLAIN[0], assistant("Blue.", loss_weight=0.0), *PLAIN[2:]]},
            {"conversation": PLAIN},
            ["Green."],
        ),
        (
            {"messages": [PLAIN[0], assistant("Red. Blue.", train_detail=DETAILS)]},
            {"conversation": CORRECTED},
            [" Blue."],
        ),
        (
            {"messages": [PLAIN[0], assistant(CORRECTED_PARTS)]},
            {"conversation": CORRECTED},
            [" Blue."],
        ),
        (
            {
                "messages": [PLAIN[0], assistant("Wait.", function_call=FUNCTION)],
                "functions": [DEFINITION],
            },
            {"conversation": [PLAIN[0], assistant("Wait.", tool_calls=[CALL])], "tools": [TOOL]},
            [f"Wait.\n{CALL_TEXT}"],
        ),
    ],
    "qwen3": [
        (
            {"messages": [PLAIN[0], THOUGHT_CALL]},
            {"conversation": [PLAIN[0], assistant("", reasoning_content="Up.", tool_calls=[CALL])]},
            [f"<think>\nUp.\n</think>\n\n{CALL_TEXT}"],
        ),
        (
            {"messages": PLAIN[:2], "reasoning": "Up."},
            {"conversation": [PLAIN[0], assistant("Blue.", reasoning_content="Up.")]},
            ["<think>\nUp.\n</think>\n\nBlue."],
        ),
        (
            {"messages": PLAIN[:2], "chat_template_kwargs": {"enable_thinking": False}},
            {"conversation": PLAIN[:2], "enable_thinking": False},
            ["Blue."],
        ),
    ],
}


@pytest.mark.parametrize("template_name", CASES)
def test_a_corpus_and_samples_give_the_templates_ids_and_the_stated_mask(tmp_path, template_name):
    tokenizer = load_reference_tokenizer()
    template = TEMPLATE_DIRECTORY / f"{template_name}.jinja"
    records = [record for record, _, _ in CASES[template_name]]
    with Writer(tmp_path, tokenizer=tokenizer, chat=Chat(template)) as writer:
        writer.write_all(Corpus.records(records))
        for record in records:
            writer.write(record)
    cases = CASES[template_name] * 2
    for sample, (_, keywords, answers) in zip(read_samples(tmp_path), cases, strict=True):
        expected = tokenizer.apply_chat_template(**keywords, chat_template=template.read_text())
        assert sample["input_ids"] == expected["input_ids"]
        assert decode_learned(sample) == "".join(answer + END_OF_TURN for answer in answers)


def test_a_kto_tag_labels_the_last_answer(tmp_path):
    records = [{"messages": PLAIN, "kto_tag": is_good} for is_good in (True, False)]
    write_samples(tmp_path, records, tokenizer=load_reference_tokenizer(), chat=True)
    samples = [(decode_learned(sample), sample["label"]) for sample in read_samples(tmp_path)]
    assert samples == [(f"Green.{END_OF_TURN}", 1), (f"Green.{END_OF_TURN}", 0)]


def test_a_reasoning_column_that_the_template_omits_raises(tmp_path):
    records = [{"prompt": "Sky?", "reasoning": "Up.", "completion": "Blue."}]
    with pytest.raises(InputError, match="reasoning"):
        write_samples(tmp_path, records, tokenizer=load_reference_tokenizer(), chat=True)
