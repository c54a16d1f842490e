"""`LocalDirectory`: a directory on a local disk or a mounted file system."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardstream.storage.directory import MISSING_FILE_ERRORS, Directory

# The errors with which mounts report that they cannot link, rename, or sync a directory.
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EINVAL, errno.EXDEV)


class LocalDirectory(Directory):
    """A directory that is accessed by system calls.

    Args:
        url: The location as the user wrote it, for messages.
        path: Its absolute path, which stays valid if the working directory changes.

    Attributes:
        temporary_prefix: The prefix of a file's name until the file is complete.
    """

    is_local = True

    def __init__(self, url: str, path: str) -> None:
        super().__init__(url, {})
        self._path = path
        self._created_directories: list[str] = []
        self.temporary_prefix = "scratch-"

    def _read[T](self, file: str, start: int | None, stop: int, check: Callable[[bytes], T]) -> T:
        with open(self._get_path(file), "rb") as stream:
            if start is None:
                return check(stream.read())
            stream.seek(start)
            return check(stream.read(stop - start))

    def get_size(self, file: str) -> int | None:
        with self.wrap_errors("read", file), suppress(*MISSING_FILE_ERRORS):
            return os.path.getsize(self._get_path(file))
        return None

    def list_file_sizes(self) -> dict[str, int]:
        with self.wrap_errors("list", ""), suppress(*MISSING_FILE_ERRORS):
            sizes = {name: self.get_size(name) for name in os.listdir(self._path)}
            # Another writer may have deleted a file since the listing.
            return {name: size for name, size in sizes.items() if size is not None}
        return {}

    def make_directories(self) -> None:
        """Create the directory and any missing parents, durably."""
        path = self._path
        while not os.path.lexists(path):
            self._created_directories.append(path)
            path = os.path.dirname(path)
        with self.wrap_errors("create the directory", ""):
            os.makedirs(self._path, exist_ok=True)
            # A new directory is an entry of its parent, so the parent must be synced.
            for created_path in self._created_directories:
                _sync_directory(os.path.dirname(created_path))

    def remove_if_new_and_empty(self) -> None:
        """Remove the directory if `make_directories` created it, and it has no files."""
        if self._created_directories:
            with suppress(OSError):
                os.rmdir(self._path)

    def create(self, file: str, data: bytes, is_durable: bool = True) -> bool:
        with self.wrap_errors("write", file), suppress(FileExistsError):
            # A hard link makes the complete file appear atomically, and fails if the name exists.
            while self.creates_exclusively:
                with self._write_temporary(data, is_durable) as path, _ignore_unsupported():
                    try:
                        os.link(path, self._get_path(file))
                    except FileNotFoundError:
                        # Another writer's cleanup has deleted the temporary file.
                        continue
                    return True
                # This mount has no hard links.
                self.creates_exclusively = False
            _write_new_file(self._get_path(file), data, is_durable)
            return True
        return False

    def replace(self, file: str, data: bytes) -> None:
        with self.wrap_errors("write", file), self._write_temporary(data, is_durable=True) as path:
            os.replace(path, self._get_path(file))

    def rename(self, file: str, new_file: str) -> bool:
        """Rename `file` to `new_file`, replacing that. Return False if the mount cannot rename."""
        with self.wrap_errors("rename", file), _ignore_unsupported():
            os.replace(self._get_path(file), self._get_path(new_file))
            return True
        return False

    def delete(self, file: str) -> None:
        with self.wrap_errors("delete", file), suppress(FileNotFoundError):
            os.remove(self._get_path(file))

    def sync(self) -> None:
        with self.wrap_errors("sync", ""):
            _sync_directory(self._path)

    @contextmanager
    def _write_temporary(self, data: bytes, is_durable: bool) -> Iterator[str]:
        """Yield the path of a new file with `data`, which is deleted on exit."""
        path = self._get_path(self.temporary_prefix + secrets.token_hex(8))
        try:
            _write_new_file(path, data, is_durable)
            yield path
        finally:
            with suppress(OSError):
                os.remove(path)

    def _get_path(self, file: str) -> str:
        return os.path.join(self._path, file) if file else self._path


@contextmanager
def _ignore_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise


def _write_new_file(path: str, data: bytes, is_durable: bool) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        if is_durable:
            with _ignore_unsupported():
                os.fsync(file.fileno())


def _sync_directory(path: str) -> None:
    # A parent of the dataset's directory may not be readable.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with _ignore_unsupported():
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
