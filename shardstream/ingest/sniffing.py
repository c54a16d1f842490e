"""Detection, from their first bytes, of files that are not the expected kind of text."""

import codecs
import re

from shardstream.errors import InputError, format_option

_LFS_POINTER = re.compile(rb"version https://git-lfs\S*\r?\noid sha256:")
# The description and the expected suffix of each binary format, by its magic number.
_BINARY_FORMATS = {
    rb".{257}ustar[\0 ]": ("a tar archive", ".tar"),
    rb"PK\x03\x04": ("a zip archive or a spreadsheet", ".zip or .xlsx"),
    rb"\x1f\x8b\x08": ("compressed by gzip", ".gz"),
    rb"\x28\xb5\x2f\xfd": ("compressed by zstd", ".zst"),
    rb"BZh[1-9]1AY&SY": ("compressed by bzip2", ".bz2"),
    rb"\xfd7zXZ": ("compressed by xz", ".xz"),
    rb"PAR1\x15": ("a Parquet file", ".parquet"),
}
_MARKUP = re.compile(
    r"\s*<(\?xml |!doctype |html[ >]|tmx[ >]|xliff[ >]|(src|ref|tst)set |mteval|doc |seg id"
    r"|url>[^<\n]*</url>)",
    re.IGNORECASE,
)
_GETTEXT_CATALOGUE = re.compile(r'(#.*\n|\s)*msgid ".*"\r?\n(".*"\r?\n)*msgstr "')
_PREFIX_BYTES = 4096


def check_not_lfs_pointer(prefix: bytes, name: str) -> None:
    """Raise if the file `name`, which starts with `prefix`, is a Git LFS pointer."""
    if _LFS_POINTER.match(prefix):
        raise InputError(
            f"{name} is a Git LFS pointer, and not the file itself. Fetch that with: git lfs pull"
        )


def check_is_text(prefix: bytes, name: str, encoding: str) -> None:
    """Raise if the file `name`, which starts with `prefix`, is clearly not text in `encoding`."""
    prefix = prefix[:_PREFIX_BYTES]
    check_not_lfs_pointer(prefix, name)
    for pattern, (description, suffix) in _BINARY_FORMATS.items():
        if re.match(pattern, prefix, re.DOTALL):
            raise InputError(
                f"{name} is {description}, and not text. Give it a name that ends in {suffix}."
            )
    if codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        return
    wide_encoding = _detect_wide_encoding(prefix)
    if wide_encoding:
        raise InputError(
            f"the text is {wide_encoding[:6].upper()}.",
            location=f"{name}, line 1",
            remedy=f"Pass {format_option('encoding', wide_encoding)}",
        )
    if prefix.count(0) > max(len(prefix) // 8, 3):
        raise InputError(
            "the file is full of NUL bytes, so it is not text. Check it.",
            location=f"{name}, line 1",
        )


def _detect_wide_encoding(prefix: bytes) -> str | None:
    # UTF-32 is tested first, since its little-endian byte order mark starts with that of UTF-16.
    if prefix.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # In UTF-16, the high byte of each ASCII character is NUL.
    even_nuls = prefix[::2].count(0)
    odd_nuls = prefix[1::2].count(0)
    threshold = max(len(prefix) // 8, 1, 8 * min(even_nuls, odd_nuls))
    if odd_nuls > threshold:
        return "utf-16-le"
    if even_nuls > threshold:
        return "utf-16-be"
    return None


def check_not_markup(prefix: str, name: str, suffix: str) -> None:
    """Raise if a file that should have one sentence per line is markup or JSON.

    Args:
        prefix: The start of the file's text.
        name: The file's name, for the error message.
        suffix: The suffix of the file's format.
    """
    if _GETTEXT_CATALOGUE.match(prefix):
        raise make_unsupported_format_error(name, "a gettext catalogue (PO)")
    if "<xliff" in prefix and _MARKUP.match(prefix):
        raise make_unsupported_format_error(name, "XLIFF")
    if _MARKUP.match(prefix):
        raise InputError(
            f"{name} is markup, and not one sentence per line.",
            remedy=f"Pass TMX or WMT's XML to {format_option('Corpus.records', flag='--input')}, "
            "give a file of <seg> elements a name that ends in .sgm, or extract the text.",
        )
    if suffix in (".json", ".jsonl", ".ndjson") and prefix.lstrip().startswith(("{", "[")):
        raise InputError(
            f"{name} holds JSON records, and not one sentence per line.",
            remedy=f"Pass it {format_option('to Corpus.records', flag='as --input')}.",
        )


def make_unsupported_format_error(name: str, description: str) -> InputError:
    """Return the error for the file `name`, whose translation format is `description`."""
    return InputError(
        f"{name} is {description}, which shardstream does not read. Convert it to TMX."
    )
