"""`HubDirectory`: a directory in a Hugging Face Hub repository, pinned to one commit."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from fsspec.config import conf
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    HfFileSystem,
    get_session,
    hf_hub_url,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from shardstream.errors import OptionError, StorageError
from shardstream.integrations.private_names import check_private_names
from shardstream.storage.failures import RequestFailure
from shardstream.storage.hub_client import limit_hub_requests
from shardstream.storage.range_file import ObjectInfo
from shardstream.storage.remote import RemoteDirectory
from shardstream.storage.retries import Permission, Retries, ServerState

check_private_names("huggingface-hub", CommitOperationAdd, "_should_ignore")

_URL = re.compile(
    r"hf://(?:(?P<type>dataset|model|space)s/)?(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
# The Hub sends nothing while it processes an API request, and allows itself 60 s for a commit.
_API_TIMEOUT_FACTOR = 4
_COMMIT_TIMEOUT_FACTOR = 12
MAX_DIRECTORY_FILES = 10_000


class HubLocation(RemoteDirectory):
    """A repository or a bucket. Its requests use the timeout and the attempts of `Retries`."""

    def request[T](self, call: Callable[[float], T], permission: Permission = "read") -> T:
        def run_attempt(timeout: float) -> T:
            factor = 1 if permission == "read" else _API_TIMEOUT_FACTOR
            with limit_hub_requests(factor * timeout):
                return call(timeout)

        return super().request(run_attempt, permission)


class HubDirectory(HubLocation):
    """A directory whose new files are staged on the Hub, and invisible until `commit`.

    `HfFileSystem` would make a commit for each file, and answer from stale listings.

    Attributes:
        staged: The commit operation of each uploaded file, by name.
        file_count: The number of files after the commit, as far as this process knows.
        is_commit_uncertain: Whether a commit got no clear response, and so may have been applied.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], retries: Retries, server: ServerState
    ) -> None:
        super().__init__(url, {**conf.get("hf", {}), **options}, retries, server)
        match = _URL.fullmatch(url.rstrip("/"))
        if not match:
            raise OptionError(f"{self.name} names no repository. Write hf://datasets/OWNER/NAME.")
        self._repo = {"repo_id": match["id"], "repo_type": match["type"] or "model"}
        self._branch = unquote(match["revision"] or "") or self.options.get("revision")
        self._root = match["path"] or ""
        # Empty until the first request resolves the branch.
        self._commit_hash = ""
        self._object_infos: dict[str, ObjectInfo] = {}
        self.staged: dict[str, Any] = {}
        self.file_count = 0
        self.is_commit_uncertain = False

    def refresh(self) -> None:
        """Make the next request use the branch's latest commit."""
        self._commit_hash = ""
        self._object_infos = {}

    def fetch(self, file: str, start: int | None, stop: int, timeout: float) -> bytes:
        headers = {}
        if start is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"
        return bytes(self._send("GET", file, timeout, **headers).content)

    def stat(self, file: str, timeout: float) -> ObjectInfo:
        # The files of a commit are immutable, so the result can be cached.
        if file not in self._object_infos:
            headers = self._send("HEAD", file, timeout).headers
            size = headers.get("X-Linked-Size") or headers["Content-Length"]
            self._object_infos[file] = ObjectInfo(int(size), self._commit_hash)
        return self._object_infos[file]

    def list_file_sizes(self) -> dict[str, int]:
        def list_files(timeout: float) -> dict[str, int]:
            revision = self._resolve_commit(timeout)
            entries = self._api.list_repo_tree(
                **self._repo, path_in_repo=self._root or None, revision=revision
            )
            # Subdirectories have no size.
            files = (entry for entry in entries if hasattr(entry, "size"))
            return {file.path.rpartition("/")[2]: file.size for file in files}

        with self.wrap_errors("list", ""):
            try:
                self.request(self._resolve_commit)
            except FileNotFoundError:
                raise StorageError(
                    f"The repository or branch of {self.name} does not exist. Create it first, "
                    "and log in with a token that has write access to it."
                ) from None
            # The directory does not exist before the first commit that adds a file to it.
            with suppress(FileNotFoundError):
                return self.request(list_files, "list")
        return {}

    def create(self, file: str, data: bytes, is_durable: bool = True) -> bool:
        # Checked before each upload, so that a write that cannot be committed stops early.
        self.file_count += 1
        self.check_file_count(self.file_count)
        with self.wrap_errors("write", file):
            [self.staged[file]] = self._preupload({file: data})
        return True

    def check_writable(self, files: Iterable[str]) -> None:
        """Raise unless the Hub would accept the names `files`. Nothing is uploaded."""
        with self.wrap_errors("write", ""):
            self._preupload(dict.fromkeys(files, b""))

    def check_file_count(self, file_count: int) -> None:
        """Raise `StorageError` if `file_count` exceeds the Hub's limit for one directory."""
        if file_count > MAX_DIRECTORY_FILES:
            raise StorageError(
                f"{self.name} would hold at least {file_count:,} files, and the Hub allows "
                f"{MAX_DIRECTORY_FILES:,} in a directory. Nothing was committed. Raise "
                "shard_bytes, or write the data to several directories."
            )

    def _preupload(self, contents: Mapping[str, bytes]) -> list[CommitOperationAdd]:
        def upload(_: float) -> list[CommitOperationAdd]:
            additions = [
                CommitOperationAdd(self._get_path(file), data) for file, data in contents.items()
            ]
            self._api.preupload_lfs_files(**self._repo, additions=additions, revision=self._branch)
            return additions

        additions = self.request(upload, "write")
        for addition in additions:
            # The client would drop the file from the commit, and report success.
            if addition._should_ignore:
                raise StorageError(
                    f"Cannot write {self.name}: the repository's .gitignore matches "
                    f"{addition.path_in_repo}. Nothing was committed. Remove that pattern, or "
                    "write to another directory."
                )
        return additions

    def take_staged(self, files: Iterable[str]) -> dict[str, Any]:
        return {file: self.staged.pop(file) for file in files}

    def commit(self, message: str, obsolete_files: Sequence[str]) -> bool:
        """Add the staged files and delete `obsolete_files`, in one commit with `message`.

        Return False, and change nothing, if the branch has advanced past the pinned commit.
        """

        def send_commit(timeout: float) -> bool:
            deletions = [CommitOperationDelete(self._get_path(file)) for file in obsolete_files]
            try:
                with limit_hub_requests(_COMMIT_TIMEOUT_FACTOR * timeout):
                    self._api.create_commit(
                        **self._repo,
                        operations=[*self.staged.values(), *deletions],
                        commit_message=message,
                        revision=self._branch,
                        parent_commit=self._resolve_commit(timeout),
                    )
            except Exception as error:
                status = RequestFailure(error).status
                # The branch is no longer at `parent_commit`.
                if status in (409, 412):
                    return False
                # These statuses are sent before the commit is processed.
                if status not in (401, 403, 429):
                    self.is_commit_uncertain = True
                raise
            return True

        with self.wrap_errors("commit to", ""):
            return self.request(send_commit, "write")

    def _get_file_system(self, timeout: float) -> tuple[Any, str]:
        # Only `glob` uses the file system.
        keywords: Any = {name: self.options.get(name) for name in ("endpoint", "token")}
        return HfFileSystem(**keywords, skip_instance_cache=True), self.url.removeprefix("hf://")

    @property
    def _api(self) -> Any:
        return HfApi(endpoint=self.options.get("endpoint"), token=self.options.get("token"))

    def _get_path(self, file: str) -> str:
        return "/".join(part for part in (self._root, file) if part)

    def _resolve_commit(self, timeout: float) -> str:
        if not self._commit_hash:
            with limit_hub_requests(_API_TIMEOUT_FACTOR * timeout):
                self._commit_hash = self._api.repo_info(**self._repo, revision=self._branch).sha
        return self._commit_hash

    def _send(self, method: str, file: str, timeout: float, **headers: str) -> Any:
        url = hf_hub_url(
            **self._repo,
            filename=self._get_path(file),
            revision=self._resolve_commit(timeout),
            endpoint=self.options.get("endpoint"),
        )
        headers |= build_hf_headers(token=self.options.get("token"))
        headers["Accept-Encoding"] = "identity"
        response = get_session().request(method, url, headers=headers)
        hf_raise_for_status(response)
        return response
