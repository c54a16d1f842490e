"""Members of zip and tar archives."""

import tarfile
import zipfile
from collections import Counter
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, Self

from shardstream.errors import InputError, format_option

MAX_HEADER_BYTES = 2**20


class _HeaderReader:
    """Limits the bytes that tarfile reads for one member's headers, which it keeps in memory."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._read_bytes = 0
        self._last_read = b""

    def read(self, size: int) -> bytes:
        self._read_bytes += size
        if self._read_bytes > MAX_HEADER_BYTES:
            # tarfile reads in chunks, so only the preceding block has the header's full size.
            header_bytes = self._read_bytes
            with suppress(tarfile.HeaderError):
                header = tarfile.TarInfo.frombuf(self._last_read, "utf-8", "replace")
                header_bytes = max(header_bytes, header.size)
            raise tarfile.ReadError(
                f"it has a header of at least {header_bytes:,} bytes, "
                f"and the limit is {MAX_HEADER_BYTES:,}"
            )
        data: bytes = self._file.read(size)
        self._last_read = data
        return data

    def tell(self) -> int:
        return self._file.tell()  # type: ignore[no-any-return]


class _CheckedHeader(tarfile.TarInfo):
    """tarfile treats a truncated or invalid header as the archive's end. Only zeros mean that."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        # This is the only public hook: tarfile parses headers without calling frombuf().
        file = tar.fileobj
        tar.fileobj = _HeaderReader(file)  # type: ignore[assignment]
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"the archive is truncated or corrupt ({error})") from None
        finally:
            tar.fileobj = file


def _open_tar(file: Any) -> tarfile.TarFile:
    # The stream mode never seeks, so it also reads pipes and decompressed streams.
    return tarfile.open(fileobj=file, mode="r|", tarinfo=_CheckedHeader, bufsize=2**16)


def list_members(stream: Any, is_zip: bool) -> list[str]:
    """Return the names of the regular files in `stream`, which is a zip or a tar archive."""
    if is_zip:
        with zipfile.ZipFile(stream) as archive:
            return [member.filename for member in archive.infolist() if not member.is_dir()]
    with _open_tar(stream) as tar:
        return [member.name.removeprefix("./") for member in tar if member.isfile()]


def open_member(stream: Any, is_zip: bool, name: str, archive_name: str, stack: ExitStack) -> Any:
    """Return a stream of one member. Raise if it is missing or occurs twice.

    Args:
        stream: The decompressed archive.
        is_zip: Whether it is a zip archive, and not a tar.
        name: The member's name.
        archive_name: The archive's name, for an error.
        stack: Closes the archive.
    """
    if not is_zip:
        return _open_tar_member(stream, name, archive_name, stack)
    archive = stack.enter_context(zipfile.ZipFile(stream))
    names = archive.namelist()
    if name not in names:
        raise _make_member_error(archive_name, f"has no member {name}", names)
    _check_no_duplicates(names, [name], archive_name)
    return stack.enter_context(archive.open(name))


def _open_tar_member(stream: Any, name: str, archive_name: str, stack: ExitStack) -> Any:
    tar = stack.enter_context(_open_tar(stream))
    members = (member for member in tar if member.isfile())
    names: list[str] = []

    # A tar is read sequentially, so a duplicate can only be detected after the member was read.
    def check_remaining_members(error_type: object, *_: object) -> None:
        if not error_type:
            remaining_names = [member.name.removeprefix("./") for member in members]
            _check_no_duplicates(names + remaining_names, names[-1:], archive_name)

    for member in members:
        names.append(member.name.removeprefix("./"))
        if names[-1] == name.removeprefix("./"):
            stack.push(check_remaining_members)
            return tar.extractfile(member)
    raise _make_member_error(archive_name, f"has no member {name}", names)


def select_members(names: list[str], pattern: str, archive_name: str) -> list[str]:
    """Return the `names` that match `pattern` or, if that is empty, the archive's only member."""
    # macOS adds a hidden metadata file for each file.
    names = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    selected_names = [name for name in names if fnmatchcase(name, pattern or "*")]
    if not selected_names:
        raise _make_member_error(archive_name, f"has no member {pattern}".strip(), names)
    _check_no_duplicates(names, selected_names, archive_name)
    if not pattern and len(selected_names) > 1:
        raise _make_member_error(archive_name, "has several members", names)
    return selected_names


def _check_no_duplicates(names: list[str], selected_names: list[str], archive_name: str) -> None:
    counts = Counter(names)
    for name in selected_names:
        if counts[name] > 1:
            raise InputError(
                f"{archive_name} holds {name} twice, so the name is ambiguous. "
                "Extract the archive, which keeps the last copy, and pass that file."
            )


def _make_member_error(archive_name: str, problem: str, names: list[str]) -> InputError:
    listing = ", ".join(names[:30])
    if len(names) > 30:
        listing += ", ..."
    option = format_option(
        "format='webdataset' to Corpus.records", flag="--input with --format webdataset"
    )
    return InputError(
        f"{archive_name} {problem}.",
        remedy=f"It holds {listing}. Name one as ARCHIVE::MEMBER, "
        f"or, if each is part of a sample, pass {option}.",
    )
