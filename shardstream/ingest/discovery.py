"""Resolution of the paths, patterns and directories that a user passes to the files of a corpus."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile

from shardstream.errors import InputError, StorageError, UnreadableError
from shardstream.format.manifest import MANIFEST
from shardstream.ingest.files import STDIN, InputFile, find_input_files
from shardstream.ingest.formats.registry import DIRECTORY_SUFFIXES
from shardstream.ingest.formats.webdataset import is_webdataset
from shardstream.storage.directory import HTTP_SCHEMES, Location
from shardstream.storage.messages import redact_secrets, wrap_storage_errors
from shardstream.storage.opening import Storage
from shardstream.storage.patterns import expand_pattern

Files = Location | Sequence[Location]
_METADATA_FILE = re.compile(r"(.*/)?([._].*|dataset_infos?\.json|state\.json|metadata\.json)")
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|holdout)(?:ing|id|idation|uation|test)?(?![a-z])"
)


def _list_specs(files: Files) -> list[str]:
    if isinstance(files, str | os.PathLike):
        return [os.fspath(files)]
    return [os.fspath(file) for file in files]


def _can_be_directory(spec: str) -> bool:
    if "://" not in spec:
        return spec != STDIN and os.path.isdir(os.path.expanduser(spec))
    if "::" in spec:
        return False
    # To avoid a request, a URL with a wildcard or a suffix is assumed to name files.
    url_path = redact_secrets(spec).split("://")[-1].partition("/")[2]
    return not re.search(r"[*{]|\.\w{1,8}$", url_path)


def find_datasets(files: Files, storage: Storage) -> list[str]:
    """Return the shardstream datasets that `files` names, or [] if it names ordinary files."""
    specs = _list_specs(files)
    # A pattern with no match is reported later, when the files are resolved.
    with suppress(InputError):
        expanded_specs = []
        for spec in specs:
            if "://" in spec:
                expanded_specs.append(spec)
            else:
                expanded_specs += expand_pattern(spec, storage)
        specs = expanded_specs
    datasets = [spec for spec in specs if _can_be_directory(spec) and _is_dataset(spec, storage)]
    if datasets and len(datasets) < len(specs):
        raise InputError(
            f"{redact_secrets(datasets[0])} is a dataset, and cannot be read with files. Append "
            "one to the other."
        )
    return datasets


def _is_dataset(spec: str, storage: Storage) -> bool:
    # A storage error recurs, and is reported, when `spec` is read as a file.
    with suppress(StorageError):
        return b'"shardstream"' in (storage.open_directory(spec).peek(MANIFEST, 64) or b"")
    return False


def find_record_files(files: Files, storage: Storage, format_name: str | None) -> list[InputFile]:
    """Return the record files that `files` names. `format_name` is the `format` option."""
    are_shards = None
    if format_name:
        are_shards = format_name == "webdataset"

    def is_shard(file: InputFile) -> bool:
        # The first tar decides for all: the last may have one sample, which is too few to tell.
        nonlocal are_shards
        if are_shards is None:
            are_shards = is_webdataset(file)
        return are_shards

    record_files = []
    for spec in _list_specs(files):
        record_files += _resolve_spec(spec, storage, is_shard, format_name)
    # A glob over a saved Hugging Face dataset may match the caches of `map` as well.
    names = " ".join(os.path.basename(file.name) for file in record_files)
    if re.search(r"\bcache-\w{16}\S*\.arrow", names) and re.search(r"\bdata-\d{5}-of", names):
        raise InputError(
            f"The files beside {record_files[0].name} include a cache of the datasets library, "
            "which would repeat records. Pass their directory instead."
        )
    return record_files


def _resolve_spec(
    spec: str, storage: Storage, is_shard: Callable[[InputFile], bool], format_name: str | None
) -> list[InputFile]:
    # An HTTP server has no directory listing.
    if not spec.startswith(HTTP_SCHEMES) and _can_be_directory(spec):
        names = _list_directory(spec, storage)
        if names:
            return _select_data_files(spec.rstrip("/"), names, storage, format_name)
    files = []
    for file in find_input_files(spec, storage, is_shard):
        is_matched_directory = file.path != os.path.abspath(spec) and os.path.isdir(file.path)
        if is_matched_directory and os.listdir(file.path):
            files += _resolve_spec(file.path, storage, is_shard, format_name)
        else:
            files.append(file)
    return files


def _list_directory(directory: str, storage: Storage) -> list[str]:
    """Return the sorted relative paths of all files below `directory`."""
    if "://" not in directory:
        root = os.path.expanduser(directory)
        return sorted(
            os.path.relpath(os.path.join(parent, name), root)
            for parent, _, names in os.walk(root, followlinks=True)
            for name in names
        )
    root = directory.rstrip("/") + "/"
    action = f"list {redact_secrets(directory)}"
    with wrap_storage_errors(action, directory, storage.options, UnreadableError):
        urls = storage.open_remote(root + "**").glob()
        return sorted(url[len(root) :] for url in urls if len(url) > len(root))


def _select_data_files(
    directory: str, names: list[str], storage: Storage, format_name: str | None
) -> list[InputFile]:
    """Return the data files among `names`. They must have one format and belong to one split."""
    display_name = redact_secrets(directory)
    directory = os.path.expanduser(directory)
    if "dataset_dict.json" in names:
        subdirectories = sorted({name.split("/")[0] for name in names if "/" in name})
        listing = ", ".join(f"{display_name}/{name}" for name in subdirectories)
        raise InputError(f"{display_name} holds several splits. Name one: {listing}.")
    # `Dataset.save_to_disk` lists its data files, which excludes the caches in the directory.
    if "state.json" in names:
        with suppress(KeyError, TypeError, ValueError):
            state = json.loads(storage.open_directory(directory).read("state.json") or b"")
            return [
                InputFile(f"{directory}/{entry['filename']}", None, storage)
                for entry in state["_data_files"]
            ]
    files = []
    for name in names:
        if _METADATA_FILE.fullmatch(name):
            continue
        file = InputFile(f"{directory}/{name}", None, storage)
        if file.suffix in DIRECTORY_SUFFIXES or (format_name and not file.suffix):
            files.append(file)
    _check_single_format(files, display_name)
    _check_single_split(files, display_name)
    return files


def _check_single_format(files: Sequence[InputFile], directory: str) -> None:
    suffixes = sorted({file.suffix for file in files})
    if len(suffixes) == 1:
        return
    contents = "no Parquet, Arrow, JSON, CSV or TSV files"
    example_suffix = ".txt"
    if suffixes:
        contents = f"{' and '.join(suffixes)} files"
        example_suffix = suffixes[-1]
    raise InputError(
        f"{directory} holds {contents}. Name those to read, as in '{directory}/*{example_suffix}*'."
    )


def _check_single_split(files: Sequence[InputFile], directory: str) -> None:
    matches = [_SPLIT_NAME.search(file.name.removeprefix(directory).lower()) for file in files]
    split_names = sorted({match[1] for match in matches if match})
    if len(split_names) > 1:
        raise InputError(
            f"{directory} holds the splits {' and '.join(split_names)}. Name the files of one, as "
            f"in '{directory}/**/*train*'."
        )


def find_parallel_files(files: Files, storage: Storage) -> list[InputFile]:
    """Return the files of one field. A `.bin` file and its `.idx` file count as one."""
    field_files = []
    for spec in _list_specs(files):
        field_files += find_input_files(_resolve_binary_stem(spec, storage), storage)
    index_names = {
        file.name.removesuffix(".bin") + ".idx" for file in field_files if file.suffix == ".bin"
    }
    return [file for file in field_files if file.name not in index_names]


def group_parallel_files(files_by_field: dict[str, list[InputFile]]) -> list[tuple[InputFile, ...]]:
    """Return groups with the n-th file of each field. Raise if their counts or orders differ."""
    names_by_field = {
        field: [file.name for file in files] for field, files in files_by_field.items()
    }
    if len({len(files) for files in files_by_field.values()}) > 1:
        descriptions = {"src": "source", "tgt": "target"}
        counts = ", but ".join(
            f"{len(names)} {descriptions.get(field, field)} files, {names!r:.300}"
            for field, names in names_by_field.items()
        )
        raise InputError(f"There are {counts}. Pass the same number of files for each field.")
    # A shell sorts a.de before a.dev.de, but a.en after a.dev.en.
    first_stems, *other_stems = (
        [name.rpartition(".")[0] for name in names] for names in names_by_field.values()
    )
    for stems in other_stems:
        if stems != first_stems and sorted(stems) == sorted(first_stems):
            raise InputError(
                f"The sides' files come in different orders: {first_stems!r:.200} and "
                f"{stems!r:.200}. Put the patterns in quotes, or name the files in one order."
            )
    return list(zip(*files_by_field.values(), strict=True))


def _resolve_binary_stem(spec: str, storage: Storage) -> str:
    """Append `.bin` if `spec` is the common stem of a `.bin` and an `.idx` file, as in fairseq."""
    stem = spec
    separator = query = ""
    if spec.startswith(HTTP_SCHEMES):
        stem, separator, query = spec.partition("?")
    is_remote = "://" in spec

    def exists(suffix: str) -> bool:
        if not is_remote:
            return os.path.exists(stem + suffix)
        # A storage error recurs, and is reported, when the file is read.
        with suppress(StorageError):
            return storage.open_remote(stem + suffix + separator + query).get_size("") is not None
        return False

    # Send no requests for a URL that is clearly a pattern or a complete file name.
    if is_remote and re.search(r"[*{]|::|\.(gz|bz2|xz|zst|bin|idx|txt)$", stem):
        return spec
    if not exists("") and exists(".idx"):
        return f"{stem}.bin{separator}{query}"
    return spec


def find_common_directory(file_groups: Sequence[Sequence[InputFile]]) -> str:
    """Return the longest directory prefix of the first file of each of `file_groups`."""
    # os.path.commonpath would collapse the "//" of a URL.
    directories = [group[0].name.partition("::")[0].split("/")[:-1] for group in file_groups]
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))
    return "".join(f"{names[0]}/" for names in levels)
