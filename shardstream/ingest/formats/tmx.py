"""TMX translation memories. The columns are the languages."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NoReturn
from xml.parsers import expat

import numpy as np
import pyarrow as pa

from shardstream.errors import InputError, format_option
from shardstream.ingest.context import ReadContext
from shardstream.ingest.files import InputFile
from shardstream.ingest.inference.columns import ColumnInference
from shardstream.ingest.inference.mapping import ColumnMapping
from shardstream.ingest.lines import MAX_RECORD_BYTES, make_too_long_error, read_text
from shardstream.ingest.rows import RUN_ROWS, Records, RowLocations
from shardstream.ingest.stats import ColumnError

# These elements contain the markup of the original document, and not its text.
_MARKUP_TAGS = {"bpt", "ept", "it", "ph", "ut"}


class _TmxParser:
    """An incremental parser of the TMX file `name`.

    Attributes:
        units: The parsed translation units, each a mapping from language to text.
        languages: The languages so far, as a set in order of appearance.
    """

    def __init__(self, name: str) -> None:
        self.units: list[dict[str, str]] = []
        self.languages: dict[str, None] = {}
        self._name = name
        self._line_numbers: list[int] = []
        self._source_language = ""
        # The state of the unit that is being parsed. `_segment_parts` is None outside a <seg>.
        self._unit: dict[str, str] = {}
        self._unit_line = 1
        self._language = ""
        self._segment_parts: list[str] | None = None
        self._markup_depth = 0
        self._input_size = 0
        self._last_unit_end = 0
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler = self._handle_start_tag
        self._parser.EndElementHandler = self._handle_end_tag
        self._parser.CharacterDataHandler = self._handle_text
        # If a file refers to a DTD, expat would silently drop the entities that it does not know.
        self._parser.SkippedEntityHandler = self._reject_entity
        self._parser.ExternalEntityRefHandler = self._reject_entity

    def parse_chunk(self, data: str | bytes | None) -> None:
        """Parse `data`, or finish the document if it is None."""
        try:
            self._parser.Parse(data or b"", data is None)
        except expat.ExpatError as error:
            raise InputError(
                f"this is not XML ({expat.ErrorString(error.code)}).",
                location=f"{self._name}, line {error.lineno:,}",
                remedy=f"Correct it, or name its {format_option('encoding')}.",
            ) from None
        except InputError:
            raise
        except (LookupError, ValueError) as error:
            # expat supports only a few encodings.
            raise InputError(
                f"{error}.",
                location=f"{self._name}, line 1",
                remedy=f"Name its {format_option('encoding')}.",
            ) from None
        self._input_size += len(data or b"")
        if self._input_size - self._last_unit_end > MAX_RECORD_BYTES:
            raise make_too_long_error(f"{self._name}, line {self._unit_line:,}")

    def pop_units(self) -> tuple[list[dict[str, str]], RowLocations]:
        """Remove the parsed units, and return them with their locations."""
        units = self.units
        locations = RowLocations(self._name, "line", np.array(self._line_numbers))
        self.units = []
        self._line_numbers = []
        return units, locations

    def get_sorted_languages(self) -> list[str]:
        """Return the languages, with the header's source language first."""
        source = self._source_language
        # The header may declare "en" for units in "en-us".
        return sorted(self.languages, key=lambda name: (name != source, name[:2] != source[:2]))

    def _handle_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "seg":
            self._segment_parts = []
        elif tag == "tuv":
            language = attributes.get("xml:lang", attributes.get("lang", ""))
            self._language = _normalize_language(language)
            self.languages[self._language] = None
        elif tag == "tu":
            self._unit = {}
            self._unit_line = self._parser.CurrentLineNumber
        elif tag == "header":
            self._source_language = attributes.get("srclang", "").lower()
        elif tag in _MARKUP_TAGS:
            self._markup_depth += 1

    def _handle_end_tag(self, tag: str) -> None:
        if tag == "seg":
            self._unit.setdefault(self._language, "".join(self._segment_parts or ()))
            self._segment_parts = None
        elif tag == "tu":
            self.units.append(self._unit)
            self._line_numbers.append(self._unit_line)
            self._last_unit_end = self._parser.CurrentByteIndex
        elif tag in _MARKUP_TAGS:
            self._markup_depth -= 1

    def _handle_text(self, text: str) -> None:
        if self._segment_parts is not None and not self._markup_depth:
            self._segment_parts.append(text)

    def _reject_entity(self, name: str | None, *_: object) -> NoReturn:
        raise InputError(
            f"the entity &{name}; is not defined in the file. Replace it with its character.",
            location=f"{self._name}, line {self._parser.CurrentLineNumber:,}",
        )


def read_tmx(file: InputFile, context: ReadContext) -> Iterator[Records]:
    """Yield one record for each translation unit of `file`."""
    parser = _TmxParser(file.name)
    # Unless the user overrides it, expat uses the encoding that the XML declares.
    chunks: Iterable[str | bytes] = file.read_chunks()
    if context.options.encoding:
        chunks = read_text(file, context.options.encoding)
    for chunk in chain(chunks, [None]):
        parser.parse_chunk(chunk)
        if parser.units and (chunk is None or len(parser.units) >= RUN_ROWS):
            units, locations = parser.pop_units()
            selected = _select_languages(parser.get_sorted_languages(), file.name, context.columns)
            columns = {
                field: _extract_texts(units, language, parser.languages, locations)
                for field, language in selected.items()
            }
            yield Records(columns, locations)
    # A language may first occur in the last unit, so the selection can only be validated now.
    if parser.languages:
        _validate_selection(parser.get_sorted_languages(), file.name, context)


def _validate_selection(languages: list[str], name: str, context: ReadContext) -> None:
    column_names = _get_column_names(languages)
    selected = _select_languages(languages, name, context.columns)
    # This raises for a selected language that the file lacks.
    ColumnMapping(selected).find_indices(list(dict.fromkeys([*languages, *column_names])), name)
    if not context.mapping.is_explicit and len(column_names) > 2:
        # This raises unless the names show which two languages are the sides.
        ColumnInference(ColumnMapping()).infer_mapping(column_names, name, are_languages=True)


def _normalize_language(language: str) -> str:
    return language.lower().replace("_", "-")


def _get_column_names(languages: list[str]) -> list[str]:
    """Return `languages` without their regions, unless only the regions distinguish them."""
    base_languages = list(dict.fromkeys(language.partition("-")[0] for language in languages))
    return base_languages if len(base_languages) > 1 else languages


def _select_languages(
    languages: list[str], name: str, inference: ColumnInference
) -> dict[str, str]:
    """Return the language of each field."""
    mapping = inference.infer_mapping(_get_column_names(languages), name, are_languages=True)
    languages_by_number = {str(number): language for number, language in enumerate(languages, 1)}
    return {
        field: languages_by_number.get(column, _normalize_language(column))
        for field, column in mapping.all_columns.items()
    }


def _extract_texts(
    units: list[dict[str, str]],
    language: str,
    all_languages: Iterable[str],
    locations: RowLocations,
) -> pa.Array:
    """Return each unit's text in `language` or, if it has none, in a regional variant of it."""
    texts = [unit.get(language) for unit in units]
    variants = [name for name in all_languages if name.startswith(f"{language}-")]
    if variants:
        for row, unit in enumerate(units):
            if texts[row] is not None:
                continue
            unit_variants = [variant for variant in variants if variant in unit]
            if len(unit_variants) > 1:
                raise ColumnError(
                    f"the unit has {' and '.join(unit_variants)}.",
                    location=locations(row),
                    remedy=f"Name one with {format_option('fields', flag='--field')}.",
                )
            if unit_variants:
                texts[row] = unit[unit_variants[0]]
    return pa.array(texts, pa.string())
