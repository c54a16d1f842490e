"""The part of the Hugging Face Hub's API that datasets need, with one repository, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from fnmatch import fnmatch
from tempfile import TemporaryDirectory
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils._runtime import is_xet_available

from tests.proxy import run_proxy

REPO = "datasets/owner/name"


class Hub:
    """A request handler for `Proxy`. `commits` lists the files of each commit, by path."""

    def __init__(self, url):
        self.url = url
        self.commits = [{}]
        self._lfs_objects = {}
        self._lock = threading.Lock()
        self.options = {"endpoint": url, "token": "dummy"}

    def __call__(self, request):
        path = unquote(urlsplit(request.path).path)
        routes = {
            rf"/api/{REPO}(?:/revision/(\w+))?": self._get_repo_info,
            rf"/api/{REPO}/tree/(\w+)/?(.*)": self._list_tree,
            rf"/api/{REPO}/paths-info/(\w+)": self._get_paths_info,
            rf"/api/{REPO}/preupload/main": self._preupload,
            rf"/api/{REPO}/commit/main": self._commit,
            rf"/{REPO}.git/info/lfs/objects/batch": self._handle_lfs_batch,
            r"/large/(\w+)": self._upload_lfs_object,
            rf"/{REPO}/resolve/(\w+)/(.*)": self._download_file,
        }
        for pattern, route in routes.items():
            match = re.fullmatch(pattern, path)
            if match:
                with self._lock:
                    response = route(request, *match.groups())
                if isinstance(response, tuple):
                    return response
                return 200, {}, json.dumps(response).encode()
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    @property
    def sha(self):
        return f"{len(self.commits) - 1:040x}"

    def _get_files(self, revision):
        return self.commits[-1 if revision in (None, "main") else int(revision, 16)]

    def _get_repo_info(self, request, revision):
        return {"id": "owner/name", "sha": self.sha if revision in (None, "main") else revision}

    def _list_entries(self, revision):
        files = self._get_files(revision)
        directories = {path.rpartition("/")[0] for path in files} - {""}
        entries = [
            {"type": "file", "path": path, "size": len(data)} for path, data in files.items()
        ]
        entries += [{"type": "directory", "path": path} for path in directories]
        return [{**entry, "oid": "0"} for entry in entries]

    def _list_tree(self, request, revision, directory):
        children = [
            entry
            for entry in self._list_entries(revision)
            if entry["path"].rpartition("/")[0] == directory
        ]
        if directory and not children:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return children

    def _get_paths_info(self, request, revision):
        return [
            entry
            for entry in self._list_entries(revision)
            if entry["path"] in unquote(request.body.decode())
        ]

    def _preupload(self, request):
        def get_upload_mode(file):  # the mock does not implement the Xet protocol
            return "lfs" if file["path"].endswith(".zst") and not is_xet_available() else "regular"

        def is_ignored(file):
            patterns = self.commits[-1].get(".gitignore", b"").decode().split()
            return any(fnmatch(file["path"].rpartition("/")[2], pattern) for pattern in patterns)

        files = json.loads(request.body)["files"]
        return {
            "files": [
                file | {"uploadMode": get_upload_mode(file), "shouldIgnore": is_ignored(file)}
                for file in files
            ]
        }

    def _handle_lfs_batch(self, request):
        def get_actions(oid):
            upload = {"upload": {"href": f"{self.url}/large/{oid}"}}
            return {} if oid in self._lfs_objects else {"actions": upload}

        return {
            "objects": [
                item | get_actions(item["oid"]) for item in json.loads(request.body)["objects"]
            ]
        }

    def _upload_lfs_object(self, request, oid):
        assert hashlib.sha256(request.body).hexdigest() == oid
        self._lfs_objects[oid] = request.body
        return {}

    def _commit(self, request):
        header, *items = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", self.sha) != self.sha:
            return 412, {}, b'{"error": "A commit has happened since."}'
        files = dict(self.commits[-1])
        for operation, value in ((item["key"], item["value"]) for item in items):
            if operation == "deletedFile":
                del files[value["path"]]
            elif operation == "lfsFile":
                files[value["path"]] = self._lfs_objects[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        self.commits.append(files)
        return {"commitOid": self.sha, "commitUrl": f"{self.url}/{REPO}/commit/{self.sha}"}

    def _download_file(self, request, revision, path):
        data = self._get_files(revision).get(path)
        if data is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if byte_range:
            return 206, {}, data[int(byte_range[1]) : int(byte_range[2]) + 1]
        return 200, {"Content-Length": len(data)}, data


@contextmanager
def run_hub():
    with (
        run_proxy("") as proxy,
        TemporaryDirectory() as cache_directory,
        patch.object(constants, "HF_ASSETS_CACHE", cache_directory),
    ):
        hub = Hub(proxy.url)
        proxy.answer = hub
        yield hub, proxy
