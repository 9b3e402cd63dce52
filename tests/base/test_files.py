import io
import os

import pytest

import dlakit
from dlakit.base.errors import FileError
from dlakit.base.files import read_bytes, read_text, write_bytes
from dlakit.base.limits import InputLimit


@pytest.mark.parametrize("given", [b"contents", io.BytesIO(), {"data": {"scale": 1}}, None])
@pytest.mark.parametrize("use", [dlakit.load_model, dlakit.load_program, read_text, lambda to: write_bytes(to, b"")])
def test_what_is_no_path_is_refused(use, given):
    with pytest.raises(dlakit.Error, match=f"a file's path is needed, not a {type(given).__name__} object"):
        use(given)


@pytest.mark.parametrize("read", [read_bytes, read_text])
def test_a_device_or_an_idle_pipe_is_refused_at_once(tmp_path, read):
    with pytest.raises(FileError, match="/dev/zero: it is a device"):
        read("/dev/zero")
    os.mkfifo(tmp_path / "idle")
    with pytest.raises(FileError, match=r"idle is (a pipe|empty)"):
        read(tmp_path / "idle")


def test_text_may_come_from_a_pipe_up_to_the_limit():
    def piped(limit):
        reader, writer = os.pipe()
        with os.fdopen(reader):
            os.write(writer, b"\xef\xbb\xbfa\r\nb\rc")
            os.close(writer)
            return read_text(f"/dev/fd/{reader}", InputLimit("a note", limit, "bytes"))

    assert piped(9) == "a\nb\nc"
    with pytest.raises(FileError, match="the limit for a note is 8 bytes"):
        piped(8)


@pytest.mark.parametrize(
    ("encoding", "words"), [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("cp1252", "line 2 has the byte 0xe9")]
)
def test_text_in_another_encoding_is_refused_by_name(tmp_path, encoding, words):
    (tmp_path / "list").write_bytes("a\ncafé\n".encode(encoding))
    with pytest.raises(FileError, match=words):
        read_text(tmp_path / "list")
