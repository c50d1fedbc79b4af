"""Reads the API keys. The gateway reads them itself, so that they never pass through Ray."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from outrider.platform.core.errors import InputError
from outrider.platform.prompts.source import decode

API_KEY_VARIABLE = "OUTRIDER_API_KEY"
_MAX_FILE_BYTES = 1 << 20


def read_api_keys(file: str | Path | None = None, given: Sequence[str] = ()) -> list[str]:
    """The keys in `given`, the environment and `file`. An empty source is refused, as it would open the server."""
    keys = [key for text in given for key in _split(text, "--api-key")]
    if API_KEY_VARIABLE in os.environ:
        keys += _split(os.environ[API_KEY_VARIABLE], API_KEY_VARIABLE)
    if file is not None:
        lines = [line for line in _read(Path(file).expanduser()).split("\n") if not line.lstrip().startswith("#")]
        keys += _split("\n".join(lines), str(file))
    return keys


def _read(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:  # the message omits the path, in case a key was given in its place
        raise InputError(f"Cannot read the file of API keys: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MB, too large for a file of API keys.")
    try:
        return decode(data, str(path))
    except InputError:
        raise InputError(f"{path} is not text. Save it as UTF-8, with one API key on each line.") from None


def _split(text: str, source: str) -> list[str]:
    keys = [key for part in re.split("[,\n]", text) if (key := part.strip())]
    if not keys:
        raise InputError(f"{source} holds no API key. Give one, or leave it out to serve without keys.")
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise InputError(f"An API key in {source} has a space or a non-ASCII character. Separate keys with commas.")
    return keys
