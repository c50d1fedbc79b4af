"""Reads a prompt file's bytes from a path or an address, and decodes them into text."""

import gzip
import io
import logging
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import GIT_LFS_POINTER
from outrider.platform.data.uris import file_system, is_remote, local_path, reporting_io_errors
from outrider.platform.prompts import limits

log = logging.getLogger(__name__)

BAD_BYTE = re.compile("[\udc80-\udcff]")  # how Python's "surrogateescape" keeps a byte that it cannot decode
_DETECTED_BYTES = 1 << 16
_WESTERN_MARGIN = 0.08  # of confidence. chardet scores "voilà" as high in Windows-1257 as in the far commoner 1252
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\xfd7zXZ": "an xz archive",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "a rich text document",
    GIT_LFS_POINTER: "a Git LFS pointer to a file that was not downloaded",
}


def read_bytes(path: str | Path, name: str) -> bytes:
    """The contents of a file, or of standard input for "-", decompressed if they are gzipped."""
    try:
        if str(path) == "-":
            data = _read_bounded(sys.stdin.buffer, name)
        elif is_remote(path):
            data = _download(str(path), name)
        else:
            with local_path(path).open("rb") as file:
                data = _read_bounded(file, name)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a prompt file.") from None
    if not data.startswith(_GZIP):
        return data
    try:
        return _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip data is damaged ({error}). Copy or compress the file again.") from None


def _download(address: str, name: str) -> bytes:
    system, path = file_system(address)
    with reporting_io_errors(address, "read", InputError):
        try:
            with system.open_input_stream(path, compression=None) as file:
                return _read_bounded(file, name)
        except FileNotFoundError:
            raise InputError(f"{name}: No such file. Give the address of a prompt file.") from None


def _read_bounded(stream: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(1 << 20):
        data.write(chunk)
        if data.tell() > limits.MAX_FILE_BYTES:
            raise too_large(name)
    return data.getvalue()


def too_large(name: str) -> InputError:
    return InputError(f"{name}: more than {limits.MAX_FILE_BYTES >> 20:,} MiB of data. Split the file and give a part.")


def decode(data: bytes, name: str, encoding: str | None = None, *, keep_bad_bytes: bool = False) -> str:
    """The text in `data`, with "\\n" line ends and no byte-order marks.

    With `keep_bad_bytes`, a byte that is not valid in the encoding is no error, and stays in the text as a `BAD_BYTE`.
    """
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{name}: this is {kind}. Give the prompts as text, CSV, JSON, JSONL or Parquet.")
    used = encoding or ("utf-8" if _is_utf8(data) else _detected_encoding(data))
    try:
        text = _tidy(data.decode(used, "surrogateescape" if keep_bad_bytes else "strict"))
    except UnicodeDecodeError as error:
        line = _tidy(data[: error.start].decode(used, "replace")).count("\n") + 1
        raise InputError(f"{name}, line {line}: {bad_byte(data[error.start], used)}") from None
    except (LookupError, ValueError):
        raise InputError(f"{name}: {used!r} is not a text encoding. Give one such as utf-8 or cp1250.") from None
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(
            f"{name}, line {line}: a NUL byte, so the file is binary or damaged. Save it as UTF-8 text, "
            "or name its --encoding."
        )
    if used != "utf-8" and not encoding:
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, name the right --encoding.", name, used)
    return text


def bad_byte(byte: int, encoding: str = "in the file's encoding") -> str:
    return f"byte {byte:#04x} is not valid {encoding}. Save the file as UTF-8, or name its --encoding."


def _is_utf8(data: bytes) -> bool:
    """Whether the data is mostly valid UTF-8. For a few damaged rows, chardet would garble all the good ones."""
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return (not damaged or damaged < non_ascii - damaged) and not _is_wide(data)


def _is_wide(data: bytes) -> bool:
    """Whether the data may be UTF-16 or UTF-32, whose plain letters are valid UTF-8 too."""
    return b"\0" in data[:_DETECTED_BYTES]


def _detected_encoding(data: bytes) -> str:
    import chardet  # which a machine that reads only UTF-8 need not have

    if not _is_wide(data):  # lines of plain ASCII say nothing about the encoding, and would outweigh the others
        data = b"\n".join(line for line in data.splitlines() if not line.isascii())
    guesses = chardet.detect_all(data[:_DETECTED_BYTES], ignore_threshold=True)
    best = max(guesses, key=lambda guess: guess["confidence"] + _WESTERN_MARGIN * (guess["encoding"] == "WINDOWS-1252"))
    return (best["encoding"] or "utf-8").lower()


def _tidy(text: str) -> str:
    # CR CR LF comes from CRLF written in text mode, a mark in mid-file from joined files, and Ctrl-Z from `copy`.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def lines(text: str) -> Iterator[str]:
    """Lines with their ends. `str.splitlines` would also split at form feeds and Unicode separators."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
