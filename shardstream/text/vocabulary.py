"""`Vocabulary`: tokens and their ids, grouped in namespaces."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from shardstream.errors import InputError, VersionError
from shardstream.ingest.lines import read_all_lines
from shardstream.storage.directory import Location
from shardstream.text.vocabulary_files import read_token_list

VOCABULARY_FILE = "vocabulary.json"
VOCABULARY_VERSION = 1
SHARED_NAMESPACE = "tokens"
_FORMAT = "shardstream-vocabulary"
_DEFAULT_ROLES = {"pad": "<pad>", "unk": "<unk>", "eos": "</s>"}
_ALLENNLP_ROLES = {"pad": "@@PADDING@@", "unk": "@@UNKNOWN@@", "bos": "@start@", "eos": "@end@"}
_ALLENNLP_NAMESPACE_BY_FIELD = {"src": "source_tokens", "tgt": "target_tokens"}
_ALLENNLP_PATTERNS_FILE = "non_padded_namespaces.txt"
# The start of a JSON object whose first two values are integers.
_TOKEN_MAPPING_START = rb'\W*\{(\s*"([^"\\]|\\.)*"\s*:\s*\d+\s*,){2}'
_UTF8_BOM = b"\xef\xbb\xbf"

# How text is split into words: "whitespace", "character", or a function.
Split = str | Callable[[str], Iterable[Any]]


class Namespace:
    """A list of tokens with ids from 0.

    Args:
        name: The namespace's name.
        tokens: The tokens, in the order of their ids.
        roles: The tokens for "pad", "unk", "bos" and "eos". Those not in `tokens` are ignored.
    """

    def __init__(self, name: str, tokens: Iterable[str], roles: Mapping[str, str]) -> None:
        self.name = name
        self._tokens = list(tokens)
        self._ids = {token: token_id for token_id, token in enumerate(self._tokens)}
        self.roles = {role: token for role, token in roles.items() if token in self._ids}

    @property
    def is_padded(self) -> bool:
        """Whether the namespace has special tokens, which a namespace of labels lacks."""
        return "unk" in self.roles

    def id(self, token: str) -> int:
        """Return the id of `token`. An unseen one gets the unknown id if padded, or else raises."""
        if token in self._ids:
            return self._ids[token]
        if self.is_padded:
            return self.get_first_id(self.roles["unk"])
        raise InputError(
            f"{token!r} is not in the namespace {self.name!r}, which contains "
            f"{self._tokens!r:.300}. Correct it, or extend the vocabulary."
        )

    def get_first_id(self, token: str) -> int:
        """Return the lowest id of `token`, which is the one that has its role."""
        # fairseq allows duplicates: text maps to the last id, and a role keeps the first.
        has_duplicates = len(self._tokens) > len(self._ids)
        if has_duplicates:
            return self._tokens.index(token)
        return self._ids[token]

    def token(self, token_id: int) -> str:
        """Return the token with the id `token_id`."""
        if not 0 <= token_id < len(self):
            raise InputError(
                f"token_id must be in [0, {len(self):,}) for the namespace {self.name!r}, got "
                f"{token_id}."
            )
        return self._tokens[token_id]

    def extend(self, tokens: Iterable[str]) -> None:
        """Give the unseen ones among `tokens` the next ids. No existing id changes."""
        for token in tokens:
            if token not in self._ids:
                self._ids[token] = len(self._tokens)
                self._tokens.append(token)

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids


class Vocabulary(Mapping[str, Namespace]):
    """A mapping from names to namespaces.

    Used as a tokenizer, it encodes a field with the namespace of that name, or else with "tokens".

    Args:
        split: "whitespace", "character", or a function from text to words.
        lowercase: Lowercase words before looking them up.
    """

    def __init__(self, *, split: Split = "whitespace", lowercase: bool = False) -> None:
        self.split = split
        self.lowercase = lowercase
        self._namespaces: dict[str, Namespace] = {}

    def extend(
        self,
        tokens: Iterable[str],
        namespace: str = SHARED_NAMESPACE,
        *,
        padded: bool | None = None,
    ) -> Namespace:
        """Add tokens to a namespace, creating it if necessary, and return the namespace.

        Args:
            tokens: The tokens to add. Known ones keep their ids.
            namespace: The namespace's name.
            padded: Whether a new namespace starts with `<pad>`, `<unk>` and `</s>`. By default it
                does, unless its name ends in "labels" or "tags".
        """
        if namespace not in self:
            if padded is None:
                padded = not namespace.endswith(("labels", "tags"))
            roles = _DEFAULT_ROLES if padded else {}
            self._namespaces[namespace] = Namespace(namespace, roles.values(), roles)
        if isinstance(tokens, str):
            tokens = [tokens]
        self[namespace].extend(tokens)
        return self[namespace]

    def get_field_namespace(self, field: str) -> Namespace:
        """Return the padded namespace that encodes the text of `field`."""
        for name in (field, _ALLENNLP_NAMESPACE_BY_FIELD.get(field, ""), SHARED_NAMESPACE):
            if name in self and self[name].is_padded:
                return self[name]
        raise InputError(
            f"The vocabulary has no padded namespace {field!r} or {SHARED_NAMESPACE!r}, only "
            f"{list(self)}."
        )

    def __getitem__(self, name: str) -> Namespace:
        return self._namespaces[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._namespaces)

    def __len__(self) -> int:
        return len(self._namespaces)

    def save(self, path: Location) -> None:
        """Write the vocabulary to `path`: a .json file, or else a directory for vocabulary.json."""
        output_path = Path(path)
        if output_path.suffix != ".json":
            output_path /= VOCABULARY_FILE
        data = {
            "format": _FORMAT,
            "version": VOCABULARY_VERSION,
            "split": self.split if isinstance(self.split, str) else "function",
            "lowercase": self.lowercase,
            "namespaces": {
                name: {"roles": namespace.roles, "tokens": list(namespace)}
                for name, namespace in self.items()
            },
        }
        output_path.parent.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so an interrupted save leaves the previous file intact.
        temporary_path = output_path.with_name(output_path.name + ".partial")
        temporary_path.write_bytes(json.dumps(data, ensure_ascii=False, indent=0).encode())
        temporary_path.replace(output_path)

    @classmethod
    def load(cls, path: Location) -> Self:
        """Read what `save` wrote to `path`, or another toolkit's vocabulary with its ids."""
        path = Path(path)
        vocabulary = cls()
        if (path / _ALLENNLP_PATTERNS_FILE).exists():
            vocabulary._namespaces = _read_allennlp_namespaces(path)
        elif path.is_dir():
            vocabulary._read_json(path / VOCABULARY_FILE)
        elif path.suffix == ".json" and not is_token_mapping(path):
            vocabulary._read_json(path)
        else:
            tokens, roles = read_token_list(path)
            vocabulary._namespaces[SHARED_NAMESPACE] = Namespace(SHARED_NAMESPACE, tokens, roles)
        return vocabulary

    def _read_json(self, path: Path) -> None:
        try:
            data = json.loads(path.read_bytes())
            if data["version"] > VOCABULARY_VERSION:
                raise VersionError(
                    f"{path} has version {data['version']}, and this shardstream reads up to "
                    f"version {VOCABULARY_VERSION}. Upgrade shardstream to open it."
                )
            self.split = data["split"]
            self.lowercase = data["lowercase"]
            for name, saved in data["namespaces"].items():
                self._namespaces[name] = Namespace(name, saved["tokens"], saved["roles"])
        except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a saved vocabulary: {error!r}.") from error


def is_vocabulary(path: Path) -> bool:
    """Return whether `path` is a saved `Vocabulary` or an AllenNLP vocabulary directory."""
    if path.is_dir():
        return (path / _ALLENNLP_PATTERNS_FILE).exists() or (path / VOCABULARY_FILE).exists()
    with path.open("rb") as file:
        # `save` writes the format key first.
        return f'"{_FORMAT}"'.encode() in file.read(100)


def is_token_mapping(path: Path) -> bool:
    """Return whether the JSON file at `path` starts like a mapping from tokens to ids."""
    try:
        with path.open("rb") as file:
            first_bytes = file.read(1000)
    except OSError:
        return False
    return bool(re.match(_TOKEN_MAPPING_START, first_bytes.removeprefix(_UTF8_BOM)))


def _read_allennlp_namespaces(directory: Path) -> dict[str, Namespace]:
    non_padded_patterns = read_all_lines(directory / _ALLENNLP_PATTERNS_FILE)
    namespaces = {}
    for path in sorted(directory.glob("[!.]*.txt")):
        if path.name == _ALLENNLP_PATTERNS_FILE:
            continue
        name = path.stem
        tokens = [line.replace("@@NEWLINE@@", "\n") for line in read_all_lines(path)]
        if any(fnmatchcase(name, pattern) for pattern in non_padded_patterns):
            namespaces[name] = Namespace(name, tokens, {})
        else:
            # The file omits the padding token, which has id 0.
            namespaces[name] = Namespace(name, [_ALLENNLP_ROLES["pad"], *tokens], _ALLENNLP_ROLES)
    return namespaces
