"""An output that is a single file, such as a profile, an index or a trace.

Its folder is the user's and gets no manifest. The file's format tells whether outrider wrote it, and a hash in the
cache folder tells whether it has been edited since.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import atomic_path, cache_dir, write_atomically
from outrider.platform.data.uris import check_local, local_path, reporting_io_errors
from outrider.tuning.output.manifest import file_hash, first_bytes

log = logging.getLogger(__name__)

FileFormat = Literal["profile", "corpus index", "timeline", "canvas page"]
_FORMAT_PREFIXES: dict[FileFormat, bytes] = {
    "profile": rb'\{\n "version": \d+,\n "hardware": ',
    "corpus index": rb'.{8}\{"__metadata__":\{"outrider-corpus-index":',
    "timeline": rb'\{"traceEvents": \[(\]|\{"ph": "M", "name": "process_name", "pid": 1,)',
    "canvas page": rb"<!doctype html>.*script-src 'unsafe-inline'\">\n<title>[^<]* outrider</title>",
}


class OutputFile:
    """A path that a command will write one file to, checked before the command does any work."""

    def __init__(self, path: Path, flag: str, format: FileFormat, inputs: Iterable[Path] = ()) -> None:
        """Refuses a path that cannot be written, or that holds anything but an unedited earlier file of this format."""
        check_local(path, flag)
        self._path = real = Path(os.path.realpath(local_path(path)))
        self._hash_file = cache_dir() / "output-files" / hashlib.sha256(os.fsencode(real)).hexdigest()
        if (real.exists() and not real.is_file()) or not real.parent.is_dir():
            raise InputError(f"{flag} needs a file name in a folder that exists, not {path}.")
        if str(real) in map(os.path.realpath, inputs):
            raise InputError(f"{flag} would replace {path}, which this command reads. Give another name.")
        with reporting_io_errors(path, "write to", InputError):
            if (start := first_bytes(real)) and not re.match(_FORMAT_PREFIXES[format], start, re.DOTALL):
                raise InputError(f"{flag} would replace {path}, which is not outrider's {format}. Give another name.")
            if start and self._hash_file.is_file() and self._hash_file.read_text() != file_hash(real):
                raise InputError(
                    f"{flag} would replace {path}, which has changed since outrider wrote it. Give another name."
                )
            with TemporaryDirectory(prefix=".outrider-", dir=real.parent) as folder:
                write_atomically(Path(folder) / "probe", "probe")

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yields a path to write to, which then becomes the file. An earlier file is kept as NAME.previous-N.EXT."""
        path, previous = self._path, None
        with reporting_io_errors(path, "write to"):
            try:
                with atomic_path(path) as partial:
                    yield partial
                    digest = file_hash(partial)
                    if path.exists() and path.stat().st_size and file_hash(path) != digest:
                        names = (path.with_stem(f"{path.stem}.previous-{n}") for n in count(1))
                        previous = path.rename(next(name for name in names if not os.path.lexists(name)))
            except BaseException:
                if previous and not path.exists():
                    previous.rename(path)
                raise
        if previous:
            log.info("Moved the earlier %s to %s", path.name, previous)
        with suppress(OSError):  # without the hash, an edited file is still kept when it is replaced
            self._hash_file.unlink(missing_ok=True)
            write_atomically(self._hash_file, str(digest))


def create_file(path: Path, text: str) -> None:
    """Writes a new file, which is the user's from then on. It replaces no file, and leaves none after an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    try:
        write_atomically(path, text)
    except BaseException:
        path.unlink()
        raise
