import ast
import pickle
import re
from pathlib import Path

import pytest

from shardstream import errors
from shardstream.errors import InputError, ShardstreamError, format_option, render_flags

ERROR_TYPES = [
    value
    for value in vars(errors).values()
    if isinstance(value, type) and issubclass(value, ShardstreamError)
]


@pytest.mark.parametrize(
    ("reference", "expected_keyword", "expected_flag"),
    [
        (format_option("max_bad"), "max_bad", "--max-bad"),
        (format_option("skip_bad", True), "skip_bad=True", "--skip-bad"),
        (format_option("quoted", False), "quoted=False", "--no-quoted"),
        (format_option("skip_rows", 0), "skip_rows=0", "--skip-rows 0"),
        (format_option("delimiter", ";"), "delimiter=';'", "--delimiter ';'"),
        (format_option("mode", "append", flag="--append"), "mode='append'", "--append"),
    ],
)
def test_option_is_rendered_for_each_interface(reference, expected_keyword, expected_flag):
    error = InputError(f"Pass {reference}.")
    assert error.args == (f"Pass {expected_keyword}.",)
    assert render_flags(error.message) == f"Pass {expected_flag}."


@pytest.mark.parametrize("error_type", ERROR_TYPES)
def test_fields_survive_pickling_and_wrapping(error_type):
    original = error_type("bad.", location="line 7", remedy=f"Pass {format_option('ids', True)}.")
    error = pickle.loads(pickle.dumps(original.with_location("a.tsv")))
    assert type(error) is error_type
    assert str(error) == "a.tsv: line 7: bad. Pass ids=True."
    assert render_flags(error.message) == "a.tsv: line 7: bad. Pass --ids."
    assert error.names_option
    assert not error.with_remedy("").names_option
    assert str(error.with_remedy("")) == "a.tsv: line 7: bad."
    assert str(original) == "line 7: bad. Pass ids=True."


def find_hard_coded_flags(node):
    """Yield the line numbers of strings with a flag, except docstrings and option references."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "format_option":
        return
    if isinstance(node, ast.FunctionDef) and re.fullmatch(r"format_\w+_option", node.name):
        return  # it builds the arguments of format_option
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = re.sub(r"\b(tar|torchrun)( --\S+)+", "", node.value)  # other programs' flags
        if re.search(r"(?<![\w-])--[a-z]", text):
            yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from find_hard_coded_flags(child)


def test_only_the_command_line_hard_codes_flags():
    example = ast.parse("""message = f"Pass --max-bad {limit}." """)
    assert list(find_hard_coded_flags(example)) == [1]

    package_directory = Path(errors.__file__).parent
    locations = []
    for file in package_directory.rglob("*.py"):
        path = file.relative_to(package_directory)
        if path.parts[0] not in ("cli", "errors.py"):
            line_numbers = find_hard_coded_flags(ast.parse(file.read_bytes()))
            locations += [f"{path}:{line_number}" for line_number in line_numbers]
    assert not locations
