"""Heuristics that infer the roles of columns from their names."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from shardstream.ingest.unused_keys import KeyRole, get_key_role

_SOURCE_TARGET_PAIRS = """
    src/tgt src/trg source/target src_text/tgt_text source_text/target_text
    source_sentence/target_sentence input/output inputs/outputs input/target inputs/targets
    input_text/target_text input_text/output_text input_ids/labels question/answer question/response
    query/answer query/response prompt/completion prompt/response prompt/answer prompt/output
    instruction/output instruction/response problem/solution premise/hypothesis sentence1/sentence2
    sent0/sent1 sentence_a/sentence_b question1/question2 text1/text2 text_a/text_b anchor/positive
    query/positive query/passage article/summary article/highlights document/summary text/summary
    dialogue/summary original/translation source/translation source/reference src/ref 1/2
"""
_LANGUAGE_NAMES = """
    aa ab af ak am an ar as ay az ba be bg bm bn bo br bs ca ce co cs cv cy da de dv dz ee el en eo
    es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi hr ht hu hy ia id ig is it iu ja jv ka
    kg ki kk kl km kn ko kr ks ku kw ky la lb lg li ln lo lt lv mg mi mk ml mn mr ms mt my nb nd ne
    nl nn no nr nv ny oc om or os pa pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq
    sr ss st su sv sw ta te tg th ti tk tl tn to tr ts tt tw ug uk ur uz ve vi wa wo xh yi yo zh zu
    afr amh ara ben bul ces cmn dan deu ell eng est eus fas fin fra guj hau heb hin hrv hun ibo ind
    isl ita jpn kan kaz khm kor lav lit mal mlt msa mya nld nob pol por ron rus slk slv spa sqi srp
    swa swe swh tam tgl tha tur ukr urd vie xho yor yue zho zul
    arabic bengali chinese czech danish dutch english finnish french german greek hebrew hindi
    hungarian indonesian italian japanese korean norwegian persian polish portuguese romanian
    russian spanish swahili swedish tamil thai turkish ukrainian urdu vietnamese
"""
_LANGUAGE = re.compile(
    rf"(?:(?:text|sentence)_)?(?:(?:{'|'.join(_LANGUAGE_NAMES.split())})(?:_[a-z]{{2}})?"
    r"|[a-z]{2,3}_(?:latn|cyrl|arab|deva|han[st]|jpan|hang|grek|hebr|thai|ethi|beng))"
    r"(?:_text|_sentence)?"
)
# As column names, these language codes usually mean something else.
_AMBIGUOUS_CODES = ("id", "no", "nr", "to", "ts")
_NON_SIDE = re.compile(r"(.*_)?(id|idx|index|key|mask|label|labels|score|weight|type_ids|no|nr)|")
# Any column beside two languages that is not metadata may be a third language.
_METADATA = re.compile(
    r"(.*_)?(author|category|comments?|corpus|dataset|date|doc|document|domain|file|filename|genre"
    r"|lang|language|length|licen[cs]e|line|notes?|origin|quality|remarks?|source|split|status|subset"
    r"|time|timestamp|topic|type|url|year|\d+)|unnamed:_\d+"
)
# A pair that omitted these columns would lack a part of its prompt.
_CONTEXT = re.compile(
    "context|instruction|input|system|system_prompt|history|passage|choices|options|tools|"
    "negative|negatives|rejected"
)
# One ASCII word with letters and digits, such as "CC-MAIN-2013-20".
_IDENTIFIER = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[!-~]+")
_REFERENCE = re.compile(r"(.*_)?(answer|solution|reference|ground_truth)")
_LABEL_NAMES = ("label", "gold_label")
_UNPAIRED_TEXT_NAMES = ("text", "sentence")
_TEXT_NAMES = (*_UNPAIRED_TEXT_NAMES, "src", "source", "input_ids")
# In a WebDataset shard, a column's name ends with the extension of its member.
_MEMBER_EXTENSIONS = ("txt", "text", "json", "mp", "npy", "gz")


def _normalize_name(name: str) -> str:
    """Return the last meaningful key of the dotted `name`, in the spelling of the lists above."""
    keys = re.sub(r"[\s-]+", "_", name.strip().casefold()).split(".")
    while len(keys) > 1 and keys[-1] in _MEMBER_EXTENSIONS and _is_known_word(keys[-2]):
        keys.pop()
    return keys[-1]


def _is_known_word(word: str) -> bool:
    return (
        word in _MEMBER_EXTENSIONS
        or word in re.split(r"[\s/]+", _SOURCE_TARGET_PAIRS)
        or bool(_LANGUAGE.fullmatch(word))
    )


def find_named_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of `names` that are a known source and its target."""
    names_by_word: dict[str, list[str]] = {}
    for name in names:
        names_by_word.setdefault(_normalize_name(name), []).append(name)
    # `src` or `tgt` pairs with any other known name, if there are only two columns.
    has_side_name = bool(names_by_word.keys() & {"src", "tgt"})
    if len(names) == 2 and has_side_name and all(_is_known_word(word) for word in names_by_word):
        first, second = names
        if _normalize_name(first) == "tgt" or _normalize_name(second) == "src":
            return [(second, first)]
        return [(first, second)]
    pairs: list[tuple[str, str]] = []
    for known_pair in _SOURCE_TARGET_PAIRS.split():
        # Numbered columns are only a pair if there is no third.
        if known_pair == "1/2" and len(names) != 2:
            continue
        source_word, target_word = known_pair.split("/")
        pairs += product(names_by_word.get(source_word, ()), names_by_word.get(target_word, ()))
    return pairs


def _is_translation_key(name: str) -> bool:
    # Hugging Face's translation datasets nest their languages in this column.
    return name.casefold().startswith("translation.")


def _find_languages(names: Sequence[str]) -> list[str]:
    translation_keys = [name for name in names if _is_translation_key(name)]
    if translation_keys:
        return translation_keys
    languages = [name for name in names if _LANGUAGE.fullmatch(_normalize_name(name))]
    return [name for name in languages if _normalize_name(name) not in _AMBIGUOUS_CODES]


def find_unambiguous_languages(names: Sequence[str]) -> list[str]:
    """Return the languages in `names`, or [] if another column may be an unknown language."""
    languages = _find_languages(names)
    if any(_is_translation_key(name) for name in languages):
        return languages
    if any(can_be_sentence(name) for name in names if name not in languages):
        return []
    return languages


def find_single_text_column(
    names: Sequence[str], get_value: Callable[[str], Any] | None = None
) -> str | None:
    """Return the only one of `names` that can be a side, if it is a known name for text.

    `get_value` returns one of the first values of a top-level column.
    """
    candidates = [name for name in names if can_be_side(name)]
    # Unlike `src`, these names imply no target, so the metadata beside them is not one.
    sentences = [
        name for name in candidates if can_be_sentence(name) and not _is_metadata(name, get_value)
    ]
    if len(sentences) == 1 and _normalize_name(sentences[0]) in _UNPAIRED_TEXT_NAMES:
        return sentences[0]
    if len(candidates) == 1 and _normalize_name(candidates[0]) in _TEXT_NAMES:
        return candidates[0]
    return None


def _is_metadata(name: str, get_value: Callable[[str], Any] | None) -> bool:
    """Return whether the name or the first value of a column shows that it is not a text."""
    if _normalize_name(name) in _TEXT_NAMES:
        return False
    # All keys inside an object such as `meta` are metadata.
    if any(get_key_role(key) is KeyRole.METADATA for key in name.split(".")):
        return True
    if get_value is None or "." in name or get_key_role(name) is not KeyRole.UNKNOWN:
        return False
    value = get_value(name)
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value))


def find_context_columns(names: Sequence[str]) -> list[str]:
    """Return the `names` that are usually a part of the prompt."""
    return [name for name in names if _CONTEXT.fullmatch(name.casefold().partition(".")[0])]


def find_label_column(names: Sequence[str]) -> str | None:
    """Return the first of `names` that is a known name for a label."""
    return next((name for name in names if _normalize_name(name) in _LABEL_NAMES), None)


def is_symmetric_pair(first: str, second: str) -> bool:
    """Return whether the names only number two sentences, as `sentence1` and `sentence2` do."""
    endings = (first[-1:] + second[-1:]).casefold()
    return first[:-1].casefold() == second[:-1].casefold() and endings in ("01", "12", "ab")


def can_be_side(name: str) -> bool:
    """Return whether `name` is neither empty nor that of an id, a mask, a label or a score."""
    return not _NON_SIDE.fullmatch(_normalize_name(name))


def can_be_sentence(name: str) -> bool:
    """Return whether `name` can be a side, and is not a known name for metadata."""
    return can_be_side(name) and not _METADATA.fullmatch(_normalize_name(name))


def is_reference(name: str) -> bool:
    """Return whether `name` is a known name for what a generated answer is compared with."""
    return bool(_REFERENCE.fullmatch(_normalize_name(name)))


def is_often_class(name: str) -> bool:
    """Return whether `name` is used both for target texts and for class labels."""
    return _normalize_name(name) in ("target", "targets")


def is_header(cells: Sequence[str]) -> bool:
    """Return whether the row `cells` is unambiguously a header."""
    words = {_normalize_name(cell) for cell in cells}
    if {"chosen", "rejected"} <= words:
        return True
    if words.intersection(_UNPAIRED_TEXT_NAMES) and words.intersection(_LABEL_NAMES):
        return True
    # A row with the cells 1 and 2 may be data.
    if find_named_pairs(cells) and not {"1", "2"} <= words:
        return True
    # Most two-letter codes are also words, so one of the languages must be English.
    has_english = bool(words & {"en", "eng", "english"})
    return has_english and len(set(_find_languages(cells))) > 1
