"""The dataset argument of a command, which is a location or `MODULE:NAME`."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from shardstream.errors import OptionError
lazy from shardstream.inspection.definition import DataDefinition
lazy from shardstream.read.reader import find_dataset_reader
lazy from shardstream.sources.mix import Mix
lazy from shardstream.sources.source import Source

_DOTTED_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(?P<module>[^:]+\.py|{_DOTTED_NAME}):(?P<name>{_DOTTED_NAME})")
# fsspec accepts these without slashes, as in `file:corpus`.
_LOCAL_PROTOCOLS = ("file", "local")


def load_definition(argument: str) -> DataDefinition:
    """Return the data that `argument` names. An existing path is never read as `MODULE:NAME`."""
    match = _REFERENCE.fullmatch(argument)
    if not match or os.path.exists(argument) or match["module"] in _LOCAL_PROTOCOLS:
        return DataDefinition(argument)

    module_name = match["module"]
    directory = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name)
        module_name = file.stem
        directory = file.absolute().parent
    # The entry stays, because the module's functions may import its neighbours later.
    sys.path.insert(0, str(directory))
    with _isolate_user_code(match["module"]):
        value = _import_module(module_name, argument, directory)
        for attribute in match["name"].split("."):
            if not hasattr(value, attribute):
                raise OptionError(
                    f"{match['module']} has no {match['name']!r}. Define it outside "
                    'if __name__ == "__main__", or name a function that returns the dataset.'
                )
            value = getattr(value, attribute)
        if callable(value):
            value = value()

    is_source = isinstance(value, Source | Mix | str | os.PathLike | list)
    if not (is_source or find_dataset_reader(value)):
        raise OptionError(
            f"{argument} must be a ShardDataset, a Source or a Mix, or a function that returns "
            f"one, got {type(value).__name__}."
        )
    return DataDefinition.from_value(value)


def _import_module(name: str, argument: str, directory: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            # The module exists, and its traceback shows which of its imports failed.
            raise
        raise OptionError(
            f"{argument} is not an existing path, and there is no module {name!r} in {directory} "
            "or on PYTHONPATH. Pass a dataset's directory or URL, or MODULE:NAME."
        ) from None


@contextmanager
def _isolate_user_code(program_name: str) -> Iterator[None]:
    """Hide the command's flags from a module that parses its own, and keep its output apart."""
    arguments = sys.argv
    sys.argv = [program_name]
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv = arguments
