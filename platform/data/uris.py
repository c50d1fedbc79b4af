"""Where files are: a local path, or an address that pyarrow can open, such as s3://bucket/key."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from outrider.platform.core.errors import InputError, OutriderError, first_line

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_FILE_URL = re.compile(r"file://(localhost)?(?=/)")
# A pasted secret may hold a bare "/", "?" or "@". In Azure's addresses, a lone name before the "@" is the container.
_LOGIN = re.compile(r"(?<=://)([^/?:]*:.*|(?<!abfs://)(?<!abfss://)[^/?]*)@")
_URL_AS_PATH = re.compile(r"(s3|gs|gcs|abfss?|hdfs|https?|file):/")  # Path has dropped the second slash
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PUBLIC_OPTIONS = ("endpoint_override", "region", "scheme")


def is_remote(address: str | Path) -> bool:
    return isinstance(address, str) and bool(_URL.match(address)) and not _FILE_URL.match(address)


def local_path(address: str | Path) -> Path:
    """The path that a local address names: it may start with ~ or file://."""
    if isinstance(address, str) and (scheme := _FILE_URL.match(address)):
        return Path(unquote(address[scheme.end() :]))
    return Path(os.path.expanduser(address))  # noqa: PTH111 (Path's own raises for an unknown user)


def check_local(address: str | Path, flag: str) -> None:
    """Refuses an address that was given to a flag that takes a path, where it would name a folder called `s3:`."""
    if isinstance(address, Path) and (scheme := _URL_AS_PATH.match(address.as_posix())):
        raise InputError(f"{flag} takes a path on this machine here, not an address that starts with {scheme[1]}://.")


def resolve_relative_to(file: Path, address: str) -> str:
    """An address that is written in `file`. A relative path starts from that file's folder."""
    return address if _URL.match(address) else str(file.parent / local_path(address))


def join_address(address: str, name: str) -> str:
    """The address of a file in a folder."""
    place, mark, query = address.partition("?") if is_remote(address) else (address, "", "")
    return f"{place.rstrip('/')}/{name}{mark}{query}"


def redacted(address: str | Path) -> str:
    """The address for logs and records: with no login, and only those options that say where it is."""
    if not is_remote(address):
        return str(address)
    place, _, query = _LOGIN.sub("", str(address)).partition("?")
    options = [option for option in query.split("&") if option.partition("=")[0] in _PUBLIC_OPTIONS]
    return f"{place}?{'&'.join(options)}" if options else place


def file_system(address: str) -> tuple["FileSystem", str]:
    """The file system of a remote address, and the path within it."""
    import pyarrow.fs

    try:
        system, path = pyarrow.fs.FileSystem.from_uri(address.replace(" ", "%20"))
    except (pyarrow.ArrowException, OSError, ValueError, ImportError) as error:
        cause = first_line(error).replace(address.replace(" ", "%20"), redacted(address))
        raise InputError(
            f"Cannot open {redacted(address)} ({cause}). Give a path or an address such as s3://bucket/key, "
            "with any login percent-encoded."
        ) from None
    return system, path.rstrip("/")


@contextmanager
def reporting_io_errors(
    address: str | Path, action: str, failure: type[OutriderError] = OutriderError
) -> Iterator[None]:
    """Reports a file system's error in the block as `failure`. `action` is a verb, such as "write to"."""
    try:
        yield
    except OSError as error:
        raise failure(f"Cannot {action} {redacted(address)}: {error.strerror or first_line(error)}") from None


def full_disk_reason(error: BaseException | None) -> str | None:
    """The system's words for a full disk or quota, if that caused the error. Libraries wrap it in their own types."""
    while error:
        code, text = getattr(error, "errno", None), "" if isinstance(error, OutriderError) else str(error)
        if found := next((each for each in _DISK_FULL if each == code or f"(os error {each})" in text), None):
            return os.strerror(found)
        if "database or disk is full" in text:  # SQLite
            return os.strerror(errno.ENOSPC)
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def reporting_full_disk(path: Path) -> Iterator[None]:
    """Reports a full disk in the block as one line, which names `path` if the error names no file of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutriderError) or not (reason := full_disk_reason(error)):
            raise
        raise OutriderError(f"Cannot write to {getattr(error, 'filename', None) or path}: {reason}") from None
