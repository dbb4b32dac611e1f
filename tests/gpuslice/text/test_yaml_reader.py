"""A file reads the same in each encoding in which people save text."""

import pytest

from gpuslice.text import yaml_reader

TEXT = "name: “café” €5\n"


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        *(f"\ufeff{TEXT}".encode(encoding) for encoding in ("utf-16-be", "utf-32-be")),
        TEXT,
    ],
)
def test_every_common_encoding_gives_the_same_text(content):
    assert yaml_reader.to_text(content) == TEXT


@pytest.mark.parametrize("content", [b"", "".encode("utf-8-sig"), "\r\n".encode("utf-16"), ""])
def test_an_empty_file_has_no_documents_and_no_warning(content, caplog):
    assert (yaml_reader.load(content, "file"), caplog.text) == ([], "")


def test_a_byte_that_windows_1252_lacks_does_not_spoil_a_file():
    assert yaml_reader.load(b"# \x81\xe9\nname: a\n", "file") == [{"name": "a"}]
