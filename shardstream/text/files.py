"""Locates the files of a tokenizer, in a local directory or on the Hugging Face Hub."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from shardstream.errors import InputError
from shardstream.storage.hub_client import clamp_hub_timeouts
from shardstream.text.tokenizer import ROLES

TEMPLATE_FILE = "chat_template.jinja"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".json", ".txt", ".model", ".spm", ".codes", ".vocab", ".yml", ".yaml")


class TokenizerFiles:
    """The files of one tokenizer.

    Args:
        source: A tokenizer file, whose directory may hold its configuration; a directory; or the
            name of a Hub repository.
    """

    def __init__(self, source: str) -> None:
        path = Path(source).expanduser()
        self.source = source
        self.name = source
        self.file: Path | None = None
        self.directory: Path | None = None
        if path.is_dir():
            self.directory = path
        elif path.exists():
            self.file = path
            self.directory = path.parent
        elif not _HUB_NAME.fullmatch(source) or source.endswith(_FILE_SUFFIXES):
            raise InputError(f"The tokenizer {source} does not exist. Check the path.")
        if self.directory:
            self.name = path.resolve().name
        # By file name: its path in the Hub's cache, or None if the repository lacks it.
        self._downloads: dict[str, Path | None] = {}

    def find_main_file(self, *names: str) -> Path:
        """Return the file that `source` names, or else the first of `names` that exists."""
        if self.file:
            return self.file
        for name in names:
            path = self.find(name)
            if path:
                return path
        location = "" if self.directory else " on the Hugging Face Hub, and is not a local path"
        raise InputError(
            f"The tokenizer {self.source} has none of {', '.join(names)}{location}. "
            "Check the name, or pass the tokenizer's file."
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """The configuration that transformers saved with the tokenizer."""
        config: dict[str, Any] = {}
        if self.file and self.file.name not in ("tokenizer.json", "vocab.txt"):
            # The configuration in this file's directory may belong to another tokenizer.
            return config
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            path = self.find(name)
            if not path:
                continue
            try:
                config.update(json.loads(path.read_bytes()))
            except (TypeError, ValueError) as error:
                raise InputError(f"{name} of {self.source} is not JSON: {error}.") from error
        return config

    @property
    def roles(self) -> dict[str, str]:
        """The token that the configuration assigns to each of `ROLES`, if any."""
        roles = {}
        for role in ROLES:
            token = self.config.get(f"{role}_token")
            if token:
                roles[role] = token["content"] if isinstance(token, dict) else token
        return roles

    @property
    def family(self) -> str:
        """The lowercase name of the tokenizer's class, or "" if the configuration has none."""
        # The configurations of older Marian models name no class.
        if "source_lang" in self.config:
            return "marian"
        return str(self.config.get("tokenizer_class") or "").lower()

    def find(self, name: str) -> Path | None:
        """Return the local path of the file `name`, or None if the tokenizer has no such file."""
        if self.directory:
            path = self.directory / name
            return path if path.exists() else None
        if name not in self._downloads:
            self._downloads[name] = self._download(name)
        return self._downloads[name]

    def _download(self, name: str) -> Path | None:
        clamp_hub_timeouts()
        try:
            return Path(hf_hub_download(self.source, name))
        except Exception as error:  # from the Hub's client, or from its HTTP library
            responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
            is_missing = 404 in [getattr(response, "status_code", None) for response in responses]
            # The cache returns a sentinel object for a file that an earlier request found missing.
            was_missing = not isinstance(try_to_load_from_cache(self.source, name), str | None)
            if is_missing or was_missing or constants.HF_HUB_OFFLINE:
                return None
            # After any other failure the file may exist, and ignoring it could change the ids.
            reason = str(error).strip().split("\n")[0]
            raise InputError(
                f"The tokenizer {self.source} is not a local path, and the Hugging Face Hub did "
                f"not return its {name} ({reason}). Check the name, your access and the connection."
            ) from error
