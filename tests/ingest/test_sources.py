import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest
import zstandard

from shardstream import Corpus, InputError
from tests.servers import serve
from tests.support import read_corpus_rows

LINES = [(f"line {i}",) for i in range(3000)]
TEXT = "".join(f"{line}\n" for (line,) in LINES).encode()
CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}
MEMBERS = {"d/a.de": TEXT, "d/a.en.gz": gzip.compress(TEXT), "d/b.de": b"x\n", "d/._a.de": b"\xff"}


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_file_is_read_completely_and_truncation_raises(tmp_path, suffix):
    file = tmp_path / f"a.de.{suffix}"
    data = CODECS[suffix](TEXT)
    file.write_bytes(data * 2)
    assert read_corpus_rows(Corpus.parallel(file)) == LINES * 2
    for corrupt_data in (data[:-3], data[: len(data) // 2], TEXT):
        file.write_bytes(corrupt_data)
        with pytest.raises(InputError, match=f"Cannot read .*a.de.{suffix}"):
            read_corpus_rows(Corpus.parallel(file))


def write_archive(path, members=MEMBERS):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as file:
            for name, data in members.items():
                file.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as file:
        for name, data in members.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(data)
            file.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["c.zip", "c.tgz", "c.tar", "c.tar.gz"])
@pytest.mark.parametrize("remote", [False, True])
def test_archive_members_are_selected_by_name_or_glob(tmp_path, name, remote):
    write_archive(tmp_path / name)
    with serve(tmp_path) as (url, _):
        archive_path = f"{url if remote else tmp_path}/{name}"
        assert read_corpus_rows(
            Corpus.parallel(f"{archive_path}::d/a.de", f"{archive_path}::d/a.en.gz")
        ) == [r * 2 for r in LINES]
        assert read_corpus_rows(Corpus.parallel(f"{archive_path}::*.de")) == [*LINES, ("x",)]
        for spec in (archive_path, f"{archive_path}::nope", f"{archive_path}::*.fr"):
            with pytest.raises(InputError, match=r"It holds d/a\.de, .*ARCHIVE::MEMBER"):
                read_corpus_rows(Corpus.parallel(spec))


def test_tar_truncated_between_members_raises(tmp_path):
    file = write_archive(tmp_path / "c.tar", {"a.de": b"1\n", "b.de": b"2\n"})
    file.write_bytes(file.read_bytes()[:1024])
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_corpus_rows(Corpus.parallel(f"{file}::*.de"))


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_truncated_anywhere_before_its_end_marker_is_an_error(tmp_path, tar_format):
    file = tmp_path / "c.tar"
    with tarfile.open(file, "w", format=tar_format) as tar:
        for name in ("a.de", "b" * 120 + ".de"):  # the second needs an extended header
            member = tarfile.TarInfo(name)
            member.size = 2
            tar.addfile(member, io.BytesIO(b"1\n"))
    data = file.read_bytes()
    assert read_corpus_rows(Corpus.parallel(f"{file}::*.de")) == [("1",), ("1",)]
    for length in range(0, 7 * 512, 256):
        file.write_bytes(data[:length])
        for member_pattern in ("*.de", "a.de"):
            with pytest.raises(InputError, match=r"Cannot read .*c\.tar"):
                read_corpus_rows(Corpus.parallel(f"{file}::{member_pattern}"))


@pytest.mark.parametrize("header_type", [b"x", b"g", b"L", b"K"])
@pytest.mark.parametrize("is_chained", [False, True])
def test_an_oversized_tar_header_is_rejected(tmp_path, header_type, is_chained):
    def make_header(size):
        header = tarfile.TarInfo("header")
        header.type = header_type
        header.size = size
        return header.tobuf(tarfile.USTAR_FORMAT) + bytes(size)

    file = write_archive(tmp_path / "c.tar", {"a.de": b"1\n"})
    prefix = make_header(512) if is_chained else b""
    file.write_bytes(prefix + make_header(2**21) + file.read_bytes())
    with pytest.raises(InputError, match="2,097,152 bytes, and the limit is 1,048,576"):
        read_corpus_rows(Corpus.parallel(f"{file}::a.de"))


def test_a_tgz_that_fails_its_checksum_is_an_error(tmp_path):
    file = write_archive(tmp_path / "c.tgz", {"a": b"1\n", "b": TEXT * 50})
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with pytest.raises(InputError, match="CRC"):
        read_corpus_rows(Corpus.parallel(f"{file}::a"))


def test_url_secrets_are_redacted(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT))
    with serve(tmp_path) as (url, _):
        corpus = Corpus.parallel(f"{url}/a.gz?signature=secret")
        assert (read_corpus_rows(corpus), corpus.get_provenance()) == (LINES, {"inputs": ["a.gz"]})
        with pytest.raises(InputError, match=r"Cannot read http.*/b: ") as caught:
            read_corpus_rows(Corpus.parallel(f"{url}/b?signature=secret"))
    assert "secret" not in str(caught.value)


def test_globs_work_on_any_file_system_and_existing_name_takes_precedence(tmp_path):
    (tmp_path / "a[1].txt").write_text("x")
    (tmp_path / "a1.txt").write_text("y")
    assert read_corpus_rows(Corpus.parallel(tmp_path / "a[1].txt")) == [("x",)]
    assert read_corpus_rows(Corpus.parallel(f"file://{tmp_path}/a?.txt")) == [("y",)]
    with pytest.raises(InputError, match="No file matches"):
        Corpus.parallel(tmp_path / "*.de")
