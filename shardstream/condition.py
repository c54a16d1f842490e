"""Conditions on a sample's numbers and strings, such as `score > 0.7 and domain != "web"`.

A condition is parsed with `ast` and interpreted on arrays. It is never executed as Python code.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from shardstream.errors import OptionError, format_option
from shardstream.ragged import Array

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda values, items: reduce(operator.or_, (values == item for item in items)),
    ast.NotIn: lambda values, items: reduce(operator.and_, (values != item for item in items)),
}
_MAX_CHARACTERS = 2000
_INTEGER = re.compile(r"[+-]?\d{1,18}")


class _Comparison(NamedTuple):
    field_names: list[str]
    constants: list[Any]
    is_ordering: bool  # whether the operator is one of < <= > >=


class Condition:
    """A parsed condition. Calling it with a mapping of columns returns a mask of their rows.

    Args:
        text: The expression. If it is invalid, `OptionError` is raised.
        is_exact: If false, numbers are compared in the dtype of their column, as old states need.

    Attributes:
        types: For each field in `text`, "float" or "string", by what it is compared with.
        strings: For each field in `text`, the strings that it is compared with.
        length_fields: The field of each term such as "length(src)". The caller supplies a column
            for each term. A field that occurs only in such terms is not in `types`.
    """

    def __init__(self, text: str, is_exact: bool = True) -> None:
        self.text = text
        self._is_exact = is_exact
        self.types: dict[str, str] = {}
        self.strings: dict[str, set[str]] = {}
        self.length_fields: dict[str, str] = {}
        self._comparisons: list[_Comparison] = []
        try:
            # This bounds the time and the recursion depth of parsing.
            if len(text) > _MAX_CHARACTERS:
                raise ValueError
            self._tree = ast.parse(text.strip(), mode="eval").body
            self._collect_comparisons(self._tree)
        except MemoryError, RecursionError, SyntaxError, TypeError, ValueError:
            raise OptionError(
                f"{text!r:.200} is not a condition. Compare fields with numbers, quoted strings or "
                "each other, by < <= > >= == != or in, and join with and, or and not: "
                """score > 0.7 and domain in ("news", "web") and length(src) < 200"""
            ) from None

    def __call__(self, columns: Mapping[str, Array]) -> Array:
        """Return the mask of the rows of `columns` that match. Strings are object arrays."""
        if self._is_exact:
            columns = {name: self._widen_floats(name, values) for name, values in columns.items()}
        return self._evaluate(self._tree, columns)

    def _widen_floats(self, name: str, values: Array) -> Array:
        """Return floats as float64, so that no constant is rounded to a shard's narrower dtype.

        A value that is the float32 of a constant, as 0.69999999 is of 0.7, becomes that constant.
        """
        if values.dtype.kind != "f":
            return values
        values = values.astype(np.float64)
        constants = set()
        for comparison in self._comparisons:
            if name in comparison.field_names:
                constants.update(comparison.constants)
        for constant in constants:
            if not isinstance(constant, float):
                continue
            with np.errstate(over="ignore"):
                rounded = np.float32(constant)
            # A constant with more digits than float32 has cannot be the origin of a stored value.
            if float(str(rounded)) == constant:
                values[values == float(rounded)] = constant
        return values

    def check_classes(self, classes: Mapping[str, Sequence[str]]) -> None:
        """Raise if a comparison has one result by class id and another by class name.

        `classes` has an entry for each field in `types`, which is empty if it has no classes.
        """
        for names, constants, is_ordering in self._comparisons:
            name = names[0]
            labels = list(classes[name])
            if not labels:
                continue
            other_labels = list(classes[names[-1]])
            is_by_name = self.types[name] == "string"
            if is_by_name and is_ordering and labels != sorted(labels):
                problem = "their ids are not in alphabetical order"
                remedy = f"List the classes to select, as in {name} in ({labels[0]!r},)."
            elif not is_by_name and constants and not _are_numeric_names_ids(labels):
                problem = "a number could be the name or the id of one"
                remedy = f"Quote the class, as in {name} == {labels[0]!r}."
            elif not is_by_name and other_labels and other_labels != labels:
                problem = f"those of {names[-1]!r} are {other_labels!r:.200}"
                remedy = "Give both fields the same classes, or compare each with a quoted class."
            else:
                continue
            raise OptionError(
                f"The condition {self.text!r:.200} is ambiguous: the classes of {name!r} are "
                f"{labels!r:.200}, and {problem}. {remedy}"
            )

    def _collect_comparisons(self, node: ast.expr) -> None:
        """Record each comparison under `node`. Raise `ValueError` for any unsupported syntax."""
        if isinstance(node, ast.BoolOp):
            for operand in node.values:
                self._collect_comparisons(operand)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            self._collect_comparisons(node.operand)
        elif isinstance(node, ast.Compare):
            # A chain such as `0 < score < 1` has one comparison for each operator.
            operands = [node.left, *node.comparators]
            for index, op in enumerate(node.ops):
                self._add_comparison(operands[index], op, operands[index + 1])
        else:
            raise ValueError

    def _add_comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> None:
        is_membership_test = isinstance(op, ast.In | ast.NotIn)
        is_collection = isinstance(right, ast.Tuple | ast.List | ast.Set)
        if type(op) not in _OPERATORS or is_membership_test != is_collection:
            raise ValueError
        operands = [left, *getattr(right, "elts", [right])]
        names = []
        constants = []
        has_length = False
        for operand in operands:
            name = _get_field_name(operand)
            if name:
                names.append(name)
            elif isinstance(operand, ast.Call):
                self.length_fields[ast.unparse(operand)] = _get_length_argument(operand)
                has_length = True
            else:
                constants.append(ast.literal_eval(operand))
        constant_types = {type(constant) for constant in constants}
        has_one_type = constant_types <= {str} or constant_types <= {int, float, bool}
        if not (names or has_length) or len(operands) < 2 or not has_one_type:
            raise ValueError
        if has_length and str in constant_types:
            raise ValueError
        if not names:
            return

        is_ordering = isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE)
        self._comparisons.append(_Comparison(names, constants, is_ordering))
        for name in names:
            strings = self.strings.setdefault(name, set())
            if str in constant_types:
                strings.update(constants)
                self.types[name] = "string"
            # A comparison of two fields does not override the type that a constant has implied.
            elif constants or name not in self.types:
                self.types[name] = "float"

    def _evaluate(self, node: Any, columns: Mapping[str, Array]) -> Array:
        if isinstance(node, ast.BoolOp):
            combine = np.logical_and if isinstance(node.op, ast.And) else np.logical_or
            return reduce(combine, (self._evaluate(operand, columns) for operand in node.values))
        if isinstance(node, ast.UnaryOp):
            return ~self._evaluate(node.operand, columns)
        values = [_evaluate_operand(operand, columns) for operand in (node.left, *node.comparators)]
        _check_same_type(node, values)
        masks = (
            _OPERATORS[type(op)](values[index], values[index + 1])
            for index, op in enumerate(node.ops)
        )
        return np.asarray(reduce(np.logical_and, masks), bool)


def _check_same_type(node: ast.Compare, values: Sequence[Any]) -> None:
    """Raise unless `values`, the operands of `node`, are all strings or all numbers."""
    items = []
    for value in values:
        if isinstance(value, list):
            items += value
        else:
            items.append(value)
    string_count = sum(_is_string(item) for item in items)
    if 0 < string_count < len(items):
        option = format_option("types={FIELD: 'float'}", flag="--type FIELD=float")
        raise OptionError(
            f"{ast.unparse(node)} compares a string with a number. Quote strings and classes, "
            f"or pass {option} for a field that should be a number."
        )


def _is_string(value: Any) -> bool:
    return isinstance(value, str) or getattr(value, "dtype", None) == np.object_


def _are_numeric_names_ids(labels: Sequence[str]) -> bool:
    """Return whether each class whose name is an integer has that integer as its id."""
    numbered = [(index, label) for index, label in enumerate(labels) if _INTEGER.fullmatch(label)]
    return all(int(label) == index for index, label in numbered)


def _get_field_name(node: ast.expr) -> str:
    """Return the name or the dotted path that `node` is, or "" for any other expression."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        parent = _get_field_name(node.value)
        if parent:
            return f"{parent}.{node.attr}"
    return ""


def _get_length_argument(call: ast.Call) -> str:
    """Return the field of `length(field)`. Raise `ValueError` for any other call."""
    if _get_field_name(call.func) != "length" or len(call.args) != 1 or call.keywords:
        raise ValueError
    name = _get_field_name(call.args[0])
    if not name:
        raise ValueError
    return name


def _evaluate_operand(node: ast.expr, columns: Mapping[str, Array]) -> Any:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [_evaluate_operand(item, columns) for item in node.elts]
    if isinstance(node, ast.Call):
        return columns[ast.unparse(node)]
    name = _get_field_name(node)
    if name:
        return columns[name]
    return ast.literal_eval(node)
