"""Reads the vocabulary files of other toolkits, with the ids that each toolkit assigns."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

lazy import yaml

from shardstream.errors import InputError
from shardstream.ingest.lines import read_all_lines

# The tokens in the order of their ids, and the token for each role.
TokenList = tuple[list[str], dict[str, str]]

_FAIRSEQ_LINE = re.compile(r"(.+) \d+( #fairseq:overwrite)?\s*", re.DOTALL)
# A token, a tab and a score or count, as SentencePiece and OpenNMT-py write them.
_SCORED_LINE = re.compile(r"(.+)\t-?[\d.]+(?:e[+-]?\d+)?\s*", re.DOTALL)
# A file with one token on each line is recognized by starting with one of these.
_LEADING_TOKENS = ("<unk>", "<blank>", "<pad>", "<s>", "</s>")
# In the order of their ids.
_FAIRSEQ_ROLES = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
_OPENNMT_ROLES = {"unk": "<unk>", "pad": "<blank>", "bos": "<s>", "eos": "</s>"}
# For a list that belongs to no toolkit: the usual spellings of each role, by priority.
_ROLE_SPELLINGS = {
    "pad": ("<pad>", "<PAD>", "[PAD]", "<blank>"),
    "unk": ("<unk>", "<UNK>", "[UNK]"),
    "bos": ("<s>", "<bos>", "<BOS>", "[BOS]", "<sos>", "<SOS>"),
    "eos": ("</s>", "<eos>", "<EOS>", "[EOS]"),
}
_MAPPING_SUFFIXES = (".json", ".yml", ".yaml")


def is_token_list(lines: Sequence[str]) -> bool:
    """Return whether `lines` start a text file that `read_token_list` supports."""
    for pattern in (_FAIRSEQ_LINE, _SCORED_LINE):
        if all(pattern.fullmatch(line) for line in lines):
            return True
    return lines[0] in _LEADING_TOKENS


def is_bare_token_list(lines: Sequence[str]) -> bool:
    """Return whether each of `lines` is one token, with no count or score."""
    if not any(lines):
        return False
    # A character vocabulary may list the space itself.
    return not any(" " in line.strip(" ") or "\t" in line for line in lines)


def read_token_list(path: Path) -> TokenList:
    """Read the vocabulary file at `path`, detecting its format."""
    if path.suffix in _MAPPING_SUFFIXES:
        return _attach_roles(read_token_mapping(path), path)
    lines = read_all_lines(path)
    if lines and _SCORED_LINE.fullmatch(lines[0]):
        return _parse_scored_lines(lines, path)
    if lines and lines[0] in _LEADING_TOKENS:
        # OpenNMT-tf gives unknown tokens the id after the last line.
        if lines[0] == "<blank>" and "<unk>" not in lines:
            lines = [*lines, "<unk>"]
        if "<unk>" in lines:
            return _attach_roles(lines, path)
    if is_bare_token_list(lines):
        return _parse_bare_lines(lines, path)
    return _parse_fairseq_lines(lines, path)


def _parse_bare_lines(lines: list[str], path: Path) -> TokenList:
    """Give each token its line index. A missing unknown token gets the next id."""
    tokens = [line.strip(" ") or line for line in lines]
    _check_not_byte_level(tokens, path)
    seen_tokens = set()
    for line_number, token in enumerate(tokens, 1):
        if token and token in seen_tokens:
            raise InputError(
                f"{path}, line {line_number:,}: {token!r:.60} repeats a token, so this is not a "
                "vocabulary with one token on each line. Correct the line."
            )
        seen_tokens.add(token)
    roles = {}
    for role, spellings in _ROLE_SPELLINGS.items():
        listed_spellings = [token for token in spellings if token in seen_tokens]
        if listed_spellings:
            roles[role] = listed_spellings[0]
    if "unk" not in roles:
        roles["unk"] = "<unk>"
        tokens.append("<unk>")
    return tokens, roles


def _parse_scored_lines(lines: list[str], path: Path) -> TokenList:
    tokens = [
        _parse_token(_SCORED_LINE, line, path, line_number, "a tab and a number")
        for line_number, line in enumerate(lines, 1)
    ]
    # SentencePiece lists its special tokens. OpenNMT-py omits them, and gives them the first ids.
    if any(re.fullmatch(r"<unk>\t0\s*", line) for line in lines):
        return _attach_roles(tokens, path)
    return list(dict.fromkeys([*_OPENNMT_ROLES.values(), *tokens])), _OPENNMT_ROLES


def _parse_fairseq_lines(lines: list[str], path: Path) -> TokenList:
    expected = "a space and a count, as in fairseq's dict.txt"
    tokens = list(_FAIRSEQ_ROLES.values())
    seen_tokens = set(tokens)
    for line_number, line in enumerate(lines, 1):
        token = _parse_token(_FAIRSEQ_LINE, line, path, line_number, expected)
        if token in seen_tokens and "#fairseq:overwrite" not in line:
            raise InputError(
                f"{path}, line {line_number:,}: {line!r:.60} repeats a token. Correct the line."
            )
        tokens.append(token)
        seen_tokens.add(token)
    return tokens, _FAIRSEQ_ROLES


def _parse_token(
    pattern: re.Pattern[str], line: str, path: Path, line_number: int, expected: str
) -> str:
    """Return the token of `line`. `expected` describes what must follow it, for the error."""
    match = pattern.fullmatch(line)
    if not match:
        raise InputError(
            f"{path}, line {line_number:,}: {line!r:.60} is not a token, {expected}. "
            "Correct the line."
        )
    return match[1]


def read_token_mapping(path: Path) -> list[str]:
    """Return the tokens of a mapping from tokens to ids, as Sockeye, Marian and GPT-2 save it."""
    text = "\n".join(read_all_lines(path))
    try:
        # The base loaders keep tokens such as `no` and `null` as strings.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        mapping = json.loads(text) if path.suffix == ".json" else yaml.load(text, loader)
        token_by_id = {int(token_id): token for token, token_id in mapping.items()}
        return [token_by_id[token_id] for token_id in range(len(mapping))]
    except AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError:
        raise InputError(
            f"{path} is not a vocabulary: it must map tokens to distinct, consecutive ids from 0."
        ) from None


def _check_not_byte_level(tokens: list[str], path: Path) -> None:
    # Byte-level vocabularies write a space as "Ġ", and are unusable without their merges.
    if 10 * sum(token.startswith("Ġ") for token in tokens) > len(tokens):
        raise InputError(
            f"{path} is only the vocabulary of a byte-level tokenizer. Pass the model's "
            "tokenizer.json, or a directory with GPT-2's encoder.json and vocab.bpe."
        )


def _attach_roles(tokens: list[str], path: Path) -> TokenList:
    """Return a complete list of `tokens` with the roles of the toolkit that wrote it."""
    _check_not_byte_level(tokens, path)
    if "<unk>" not in tokens:
        raise InputError(f"{path} has no <unk>. Add it, or pass the model's tokenizer.json.")
    if "<blank>" in tokens:
        return tokens, _OPENNMT_ROLES
    return tokens, _FAIRSEQ_ROLES
