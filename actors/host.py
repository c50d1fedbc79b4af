"""The actor that holds one role.

This module travels to the worker by value and imports nothing of outrider's. The worker therefore takes on the
caller's import path and environment first, before any library that reads its settings on import.
"""

import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_PREFIXES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "MLFLOW_", "OUTRIDER_")
_NAMES = {
    "XDG_CACHE_HOME",
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
}


@dataclass(frozen=True, repr=False)
class Surroundings:
    """What a role would have found in the caller's process.

    The variables hold access tokens, so they go as an argument: a `runtime_env` is kept in Ray's records, and has
    any `$` in its values expanded.
    """

    variables: dict[str, str]
    directory: Path
    import_path: list[str]

    @classmethod
    def here(cls) -> Self:
        return cls(_forwarded_variables(), Path.cwd(), [str(Path(entry).absolute()) for entry in sys.path])

    def adopt(self) -> None:
        os.environ.update(self.variables)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]
        if self.directory.is_dir():  # another node may not have it
            os.chdir(self.directory)


def _forwarded_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES) or name.upper() in _NAMES}


class Host:
    def __init__(self, surroundings: Surroundings, recipe: bytes) -> None:
        # Ray reports a constructor that raises as a dead actor, so the error waits for the calls.
        self._failure: Exception | None = None
        try:
            surroundings.adopt()
            factory, args = pickle.loads(recipe)
            self._role = factory(*args)
        except Exception as error:
            self._failure = error

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        if self._failure is not None:
            raise self._failure
        return getattr(self._role, method)(*args)
