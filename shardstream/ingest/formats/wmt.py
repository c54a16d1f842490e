"""WMT's test sets: one side in an SGML file, or all sides in an XML file."""

import html.entities
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from xml.etree import ElementTree

import pyarrow as pa

from shardstream.errors import InputError, format_option
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.lines import read_text
from shardstream.ingest.rows import Records, RowLocations
from shardstream.ingest.sniffing import check_not_markup, make_unsupported_format_error
from shardstream.ingest.unused_keys import record_ignored_key

SEGMENT_SUFFIXES = (".sgm", ".sgml", ".xml")
_DOCUMENT = "document"
_MAX_CHARACTERS = 2**27
# SGML need not escape & and <, so an XML parser cannot read it. The groups are the id of a <doc>,
# and the id, the text and the terminator of a <seg>.
_ELEMENT = re.compile(
    r"<doc\s[^>]*?docid=[\"']?([^\"'\s>]*)"
    r"|<seg(?:\s+id=[\"']?([^\"'\s>]*))?[^>]*?(?:/>|>(.*?)(</seg>|<seg[ >]|\Z))",
    re.IGNORECASE | re.DOTALL,
)
_ENTITY = re.compile(r"&#?\w+;")


def _read_all_text(file: InputFile, context: ReadContext) -> str:
    chunks = []
    character_count = 0
    for chunk in read_text(file, context.options.text_encoding):
        chunks.append(chunk)
        character_count += len(chunk)
        if character_count > _MAX_CHARACTERS:
            raise InputError(f"{file.name} is over {_MAX_CHARACTERS:,} characters. Split it.")
    return "".join(chunks)


def _unescape_entity(match: re.Match[str]) -> str:
    entity = match[0]
    if entity.startswith("&#"):
        return html.unescape(entity)
    # Only complete names are replaced: `html.unescape` would find `&not` in `&notit;`.
    return html.entities.html5.get(entity[1:], entity)


def read_segments(file: InputFile, context: ReadContext) -> tuple[list[str], list[str]]:
    """Return the name and the text of each `<seg>` in `file`."""
    text = _read_all_text(file, context)
    if re.search(r"<(dataset|tmx|xliff)[ >]", text[:4096]) or "<seg" not in text.lower():
        check_not_markup(text[:4096], file.name, "")
        raise InputError(f"{file.name} has no <seg> elements. If it is plain text, rename it.")
    current_document = ""
    names = []
    texts = []
    for match in _ELEMENT.finditer(text):
        document_id, segment_id, content, terminator = match.groups()
        if document_id is not None:
            current_document = document_id
            continue
        # A self-closing <seg/> has no terminator.
        if terminator is not None and terminator.lower() != "</seg>":
            line_number = text.count("\n", 0, match.start()) + 1
            raise InputError(
                "the <seg> is not closed. Correct it.",
                location=f"{file.name}, line {line_number:,}",
            )
        names.append(f"{segment_id} of {current_document}")
        single_line = re.sub(r"\s*[\r\n]\s*", " ", content or "").strip(" \t")
        texts.append(_ENTITY.sub(_unescape_entity, single_line))
    return names, texts


def check_aligned(segments_by_file: Mapping[str, Sequence[str]]) -> None:
    """Raise unless all files of `segments_by_file` have the same segment names in one order."""
    for names in zip_longest(*segments_by_file.values(), fillvalue="none"):
        if len(set(names)) > 1:
            mismatch = ", but ".join(
                f"{file_name} has segment {name}"
                for file_name, name in zip(segments_by_file, names, strict=True)
            )
            raise InputError(
                f"At the same position, {mismatch}. Give both the same segments, in one order."
            )


def read_wmt(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield the segments of the XML `file`.

    The columns are the languages or, for several references, `LANGUAGE.TRANSLATOR`. The column
    `document` has the id of each segment's document.
    """
    try:
        root = ElementTree.fromstring(_read_all_text(file, context))
    except ElementTree.ParseError as error:
        raise InputError(
            f"this is not XML ({error}).", location=f"{file.name}, line {error.position[0]:,}"
        ) from None
    if root.tag.endswith("xliff"):
        raise make_unsupported_format_error(file.name, "XLIFF")
    # The texts by (document index, segment id), and then by (language, translator).
    rows: dict[tuple[int, str], dict[tuple[str, str], str]] = {}
    document_ids = []
    for document_index, document in enumerate(root.iter("doc")):
        document_ids.append(document.get("id") or str(document_index + 1))
        for side in (*document.findall("src"), *document.findall("ref")):
            column_key = (side.get("lang", side.tag), side.get("translator", ""))
            for segment in side.iter("seg"):
                row = rows.setdefault((document_index, segment.get("id", "")), {})
                row[column_key] = "".join(segment.itertext())
    if not rows:
        parallel_option = format_option("use Corpus.parallel", flag="--src and --tgt")
        raise InputError(
            f"{file.name} is XML, but not WMT's.",
            remedy=f"For TMX pass {format_option('format', 'tmx')}, and for one side's "
            f"<seg> elements, {parallel_option}.",
        )
    column_keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    languages = [language for language, _ in column_keys]
    names = [
        language if languages.count(language) == 1 else f"{language}.{translator}"
        for language, translator in column_keys
    ]
    mapping = context.columns.infer_mapping(names, file.name, are_languages=True)
    values = [[row.get(key, "") for row in rows.values()] for key in column_keys]
    values.append([document_ids[document_index] for document_index, _ in rows])
    names.append(_DOCUMENT)
    indices = mapping.find_indices(names, file.name)
    for index, name in enumerate(names):
        if index not in indices.values():
            record_ignored_key(name, context.stats)
    columns = {field: pa.array(values[index], pa.string()) for field, index in indices.items()}
    yield Records(columns, RowLocations.from_range(file.name, "segment", 0, len(rows)))
